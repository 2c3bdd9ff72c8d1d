"""The workload of `--good`: two commands, each of whose differences is a change."""
