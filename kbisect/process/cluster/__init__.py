"""Running tasks on a Ray cluster: a local runner in each slot, and the session on the user's machine."""
