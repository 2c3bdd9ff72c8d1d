"""A private view of the file system for each run of a command: it sees the user's files, and its writes are its own."""
