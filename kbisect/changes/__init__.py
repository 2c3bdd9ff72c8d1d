"""Listing a workload's changes, and switching them on in a trial. It runs in workers only."""
