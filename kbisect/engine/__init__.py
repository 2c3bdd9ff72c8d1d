"""The one loop: ask the search, run, record, emit events."""
