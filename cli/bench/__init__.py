"""`quantloader bench`: our kernels against the alternatives, in one interleaved run."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
