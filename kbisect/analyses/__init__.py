"""Questions besides the search. A folder has a parent's and a child's half; a file has only the first."""
