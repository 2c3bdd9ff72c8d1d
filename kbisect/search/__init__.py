"""The search, pure: observations in; next trials and findings out. No I/O, no clock, no torch."""
