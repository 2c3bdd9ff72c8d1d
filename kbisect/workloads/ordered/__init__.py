"""A command or a hunt file, run at each of some commits or values."""
