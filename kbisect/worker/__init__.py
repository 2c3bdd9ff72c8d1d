"""The child's side: load the hunt, apply changes, execute, and report over msgpack."""
