"""One run in which each kernel that has no original is checked, call by call."""
