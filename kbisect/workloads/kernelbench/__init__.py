"""KernelBench solutions, each judged and timed against its problem."""
