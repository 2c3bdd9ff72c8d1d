"""The workload of a hunt file: a Python file with a module-level `hunt`."""
