"""Sessions as text and files for people to read."""
