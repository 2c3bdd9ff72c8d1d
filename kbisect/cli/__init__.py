"""The command line: a thin view of the engine's events."""
