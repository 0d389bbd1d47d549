"""The memory-bound work around a GEMM, which our Triton kernels do, or else comfy-kitchen and torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch

from ..formats import Format, Shape
from ..lora.side_branch import SideBranch
from ..packed import PackedWeight
from .call import Call

TRITON, EAGER, PLAIN = "triton", "eager", "plain"  # The best first. The plain one has only a dequantizer.

SMALLEST_INPUT_PEAK = 2.0**-80  # Stands in for zero, so that a scale and its inverse both stay normal float32 numbers.
ROTATION = 256  # Columns that are rotated together for INT8: the only size that kitchen has fused kernels for.
# A LoRA moves an INT8 weight to a grid that is at least this much coarser. On its own grid, a change of under half a
# step would be rounded away everywhere. On the new one the codes fall between the steps, and each change counts.
LEAST_REGRID = 1.03


class Scaling(Enum):
    """Where an input's float32 scale comes from.

    A scale that tokens share is a power of two, and ignores tokens that are not finite. So the other samples of a
    batch only shift a token's exponents, and do not change how it rounds.
    """

    TOKEN = "each token's own peak. The scales come back multiplied by the given number, if any"
    MEASURED = "the input's peak"
    EXPECTED = "the given scale, unless the input proves it wrong"
    FIXED = "the given scale, and larger values are clamped"


class LoraColumns(NamedTuple):
    """Further columns for an input: `(x @ down) * gains`, from column `start` on. Only Triton works them out."""

    down: torch.Tensor  # [K, rank], of the input's dtype.
    gains: torch.Tensor  # [1, rank], float32.
    start: int  # No less than K, and on the edge of a tile of block scales.


class InputSpec(NamedTuple):
    """How a GEMM wants its input."""

    format: Format  # FP8 or NVFP4.
    shape: Shape  # Of the codes, counted in values. They are zero beyond the input and its tail.
    scaling: Scaling
    given: torch.Tensor | None = None  # One float32.
    tail: LoraColumns | None = None


class Activations(NamedTuple):
    codes: torch.Tensor  # Bytes.
    scale: torch.Tensor  # float32: [1, 1], or [M, 1] for tokens.
    block_scale: torch.Tensor | None  # Swizzled bytes.


class Int8Weight(NamedTuple):
    """codes * scale, in a basis where each `rotation` columns have been multiplied by a Hadamard matrix."""

    codes: torch.Tensor  # int8 [N, K]
    scale: torch.Tensor  # float32: [N, 1], or one value.
    rotation: int  # 0 for none.


Dequantize = Callable[[PackedWeight, torch.dtype], torch.Tensor]


@dataclass(frozen=True)
class Backend:
    """All inputs are `aligned`."""

    name: str
    dequantize: Dequantize  # The values of `decode`.
    expand: Callable[[PackedWeight], tuple[torch.Tensor, torch.Tensor]]  # To [N, K] e4m3 bytes and [N, 1] scales.
    quantize: Callable[[torch.Tensor, InputSpec], Activations]
    # (y, rows, columns, bias, dtype): `y * rows * columns + bias` in y's own memory, as a dtype of the same width.
    rescale: Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.dtype], torch.Tensor]
    # (call, balance): its weight over `balance` [K], rotated and padded. It folds a long call's branch in, if it can.
    to_int8: Callable[[Call[PackedWeight], torch.Tensor | None], Int8Weight]
    # (weight, a branch of one step, peaks): their sum on a coarser grid. `peaks` [N, 1] bound the branch's rows.
    add_to_int8: Callable[[Int8Weight, SideBranch, torch.Tensor], Int8Weight]


@cache
def load_backend(name: str) -> Backend:
    """Imported on first use, so that a report never loads Triton."""
    return import_module(f".{name}_backend", __package__).BACKEND
