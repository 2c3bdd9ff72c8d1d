"""Judging tensors. Runs in workers only."""
