"""Verdicts on real architectures: `python -m benchmarks.verdicts`."""
