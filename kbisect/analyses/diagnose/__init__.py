"""Each kernel alone."""
