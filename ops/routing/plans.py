"""What routing is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from ..adapters.branch_call import BranchCall
from ..packed import PackedWeight
from ..scheme import Scheme
from ..sharing import Held
from .verdicts import SIZE_CLASSES

EXACT, CPU = "exact", "cpu"  # The routes that need no check.


class Linear(Protocol):
    """A route, ready to run. It may leave `branch` to its caller, and ignore `held`."""

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        branch: BranchCall | None = None,
        held: Held | None = None,
    ) -> torch.Tensor: ...


class Case(NamedTuple):
    """All that a choice of route depends on, apart from the input's length."""

    scheme: Scheme
    device: torch.device
    dtype: torch.dtype
    sums_in_half: bool = False  # See `devices.sums_in_half`.
    has_lora: bool = False  # The input is long, and has a branch that the GEMM should take in.
    is_precise: bool = False  # Inputs must not be rounded to 4 bits.
    is_calibrated: bool = False  # The weight has an `input_scale`, which saves some routes a pass.


class Obstacle(NamedTuple):
    """Why a kernel that exists is not in use, and what the user can do about it."""

    reason: str
    remedy: str
    is_fault: bool = True  # If not, the layer runs as its options ask, and the remedy is only a tip.


class Step(NamedTuple):
    """What one size class runs."""

    route: str
    title: str
    linear: Linear
    key: str = ""  # Of the verdict that a failure overturns. The exact route has none.
    speedup: float = 0.0  # 0 until it has been timed.
    caveat: Obstacle | None = None


@dataclass
class Plan:
    steps: list[Step]
    obstacles: list[Obstacle] = field(default_factory=list)  # What keeps a faster kernel out of use.
    has_kernel: bool = False  # A quantized GEMM works, so a size class on the exact route lost nothing by it.
    checked: bool = False  # It rests on verdicts, not only on hope.
    used: list[bool] = field(default_factory=lambda: [False] * SIZE_CLASSES)
