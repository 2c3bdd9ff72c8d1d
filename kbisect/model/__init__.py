"""What a user declares, and the plain values that all parts share."""
