"""A Python file with a module-level `hunt`."""
