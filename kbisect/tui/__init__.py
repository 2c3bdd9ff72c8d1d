"""The terminal app: a thin view of the engine's events."""
