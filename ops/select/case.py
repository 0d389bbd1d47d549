"""What the choice of a kernel goes by. Neither a clock nor free memory is part of it."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import NamedTuple

import torch

from ..scheme import Scheme

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
LENGTH_LIMITS = (128, 2048)  # The token counts at which medium and long inputs begin.
_LARGEST_BATCH = 64  # A longer first axis holds frames, windows or pixels.


def sample_tokens(shape: tuple[int, ...]) -> int:
    """The tokens of one sample of an input. ComfyUI batches as memory allows, and that must not change the kernel."""
    tokens = math.prod(shape[:-1])
    return tokens // shape[0] if len(shape) > 2 and shape[0] <= _LARGEST_BATCH else tokens


class Length(IntEnum):
    SHORT = 0
    MEDIUM = 1
    LONG = 2

    @classmethod
    def of(cls, tokens: int) -> Length:
        medium, long = LENGTH_LIMITS
        if tokens >= long:
            return cls.LONG
        return cls.MEDIUM if tokens >= medium else cls.SHORT

    @property
    def label(self) -> str:
        medium, long = LENGTH_LIMITS
        return (f"under {medium} tokens", f"{medium} to {long - 1} tokens", f"{long} tokens or more")[self]


class Case(NamedTuple):
    scheme: Scheme
    device: torch.device
    dtype: torch.dtype
    length: Length = Length.LONG
    has_lora: bool = False  # The input is long, and has a branch that the GEMM should take in.
    is_precise: bool = False  # The input must not be rounded to 4 bits.
    sums_in_half: bool = False  # See `devices.sums_in_half`.
