"""The memory-bound work around a GEMM, which Triton, comfy-kitchen and plain torch can each do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch

from ..formats import Format
from ..packed import PackedWeight

Shape = tuple[int, int]

SMALLEST_INPUT_PEAK = 2.0**-80  # Stands in for zero, so that a scale and its inverse both stay normal float32 numbers.


class Scaling(Enum):
    """Where an input's float32 scale comes from.

    A scale that tokens share is a power of two, and ignores tokens that are not finite. So the other samples of a
    batch only shift a token's exponents, and do not change how it rounds.
    """

    TOKEN = "each token's own peak"
    MEASURED = "the input's peak"
    EXPECTED = "the given scale, unless the input proves it wrong"
    FIXED = "the given scale, and larger values are clamped"
    GAIN = "none: the input is multiplied by the given number, if any. For formats whose groups reach any size"


class Tail(NamedTuple):
    """Further columns for an input: `(x @ down) * gains`, from column `start` on."""

    down: torch.Tensor  # [K, rank], of the input's dtype.
    gains: torch.Tensor  # [1, rank], float32.
    start: int  # No less than K, and on the edge of a tile of block scales.


class Quantizing(NamedTuple):
    """How a GEMM wants its input."""

    format: Format
    shape: Shape  # Of the codes, counted in values. They are zero beyond the input and its tail.
    scaling: Scaling
    given: torch.Tensor | None = None  # One float32.
    tail: Tail | None = None


class Activations(NamedTuple):
    codes: torch.Tensor  # Bytes.
    scale: torch.Tensor | None  # float32: [1, 1], or [M, 1] for tokens. None for GAIN.
    block_scale: torch.Tensor | None  # Swizzled bytes.


Dequantize = Callable[[PackedWeight, torch.dtype], torch.Tensor]
Quantize = Callable[[torch.Tensor, Quantizing], Activations]
Rescale = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.dtype], torch.Tensor]


@dataclass(frozen=True)
class Backend:
    """All inputs are `dense`."""

    name: str
    dequantize: Dequantize  # The values of `decode`.
    expand: Callable[[PackedWeight], tuple[torch.Tensor, torch.Tensor]]  # To [N, K] e4m3 bytes and [N, 1] scales.
    quantize: Quantize
    # (y, rows, columns, bias, dtype): `y * rows * columns + bias` in y's own memory, as a dtype of the same width.
    rescale: Rescale


Kernel = Callable[[torch.Tensor, PackedWeight, torch.Tensor | None, Backend], torch.Tensor]


@cache
def load_backend(name: str) -> Backend:
    """Imported on first use, so that a report never loads Triton."""
    return import_module(f".{name}_backend", __package__).BACKEND
