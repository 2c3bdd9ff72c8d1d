"""A finding under compute-sanitizer."""
