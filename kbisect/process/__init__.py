"""Workers: their jobs and messages, and starting, timing out and killing them. `child` is their own side."""
