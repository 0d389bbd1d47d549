"""Patches to a packed weight: beside it, or merged into it."""
