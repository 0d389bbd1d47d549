"""The parts of `speed_estimate.py`. docs/speed.md gives the method."""
