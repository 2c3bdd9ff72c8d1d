"""One run in which each swapped function is judged, call by call, against the original."""
