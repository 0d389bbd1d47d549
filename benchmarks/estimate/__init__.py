"""The parts of `speed_estimate.py`. docs/results.md gives the method."""
