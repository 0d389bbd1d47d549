"""Kernels. Each takes a 2-D input, a `PackedWeight` and a bias."""
