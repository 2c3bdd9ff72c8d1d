"""Building a model, running it and judging the run, for every workload and analysis. In workers only."""
