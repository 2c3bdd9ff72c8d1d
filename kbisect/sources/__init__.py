"""Ways to get a hunt. Each runs in a worker and gives the same kind of `Hunt`."""
