"""Watching a real job as it runs, and hunting a step that was caught in it."""
