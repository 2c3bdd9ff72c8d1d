"""Questions about a hunt besides the search. Each folder has a parent's half, and most a child's half."""
