"""`quantloader doctor`: which kernel each format gets on this machine, and whether every kernel works."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
