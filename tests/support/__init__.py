"""Fixtures' building blocks. They share no code with the pack, so that they can be its independent truth."""
