"""A side branch for the length of one call, as the plain tensors that reach the custom op."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from .. import devices
from ..kernels import cpu

Prepared = TypeVar("Prepared")

BESIDE, FOLDED, APPENDED = "beside", "folded", "appended"

# By a branch's table of gains, which it replaces whenever a strength changes. An op's arguments can only be tensors.
_prepared = WeakTensorKeyDictionary()


def at_step(table: torch.Tensor, step: torch.Tensor | None) -> torch.Tensor:
    """The row for this sampling step. The last one holds for all later steps."""
    if step is None or len(table) == 1:
        return table[:1]
    return table.index_select(0, step.to(table.device).clamp(max=len(table) - 1).reshape(1))


def add_beside(y: torch.Tensor, x: torch.Tensor, down: torch.Tensor, gains: torch.Tensor, up: torch.Tensor) -> None:
    """Adds `(x @ down * gains) @ up` to the 2-D `y`. Under autocast, `x` may have another dtype than `y`."""
    x, down, up = (tensor.to(y.device, y.dtype) for tensor in (x, down, up))
    gains = gains.to(y.device)
    if y.is_cpu and not torch.compiler.is_compiling() and not y.requires_grad:
        cpu.add_low_rank(y, x, down, gains, up)  # torch's 16-bit matmul is emulated on many CPUs.
    else:
        y.addmm_((x @ down).mul_(gains), up)


def with_branch(
    y: torch.Tensor, x: torch.Tensor, down: torch.Tensor, gains: torch.Tensor, up: torch.Tensor
) -> torch.Tensor:
    """`add_beside`, for a layer's input and output with any leading axes."""
    outputs = y.reshape(-1, y.shape[-1])
    add_beside(outputs, x.reshape(-1, x.shape[-1]), down, gains, up)
    return outputs.view(y.shape)


@dataclass
class BranchCall:
    down: torch.Tensor  # [K, rank]
    up: torch.Tensor  # [rank, N]
    gains: torch.Tensor  # [steps, rank], float32.
    step: torch.Tensor | None = None
    smoothing: torch.Tensor | None = None  # The GEMM's input has been multiplied by this, and the branch's must not be.
    way: str = ""  # Set by the code that applies it. If no kernel has, the router adds it to the output.

    def unsmoothed_down(self, device: torch.device) -> torch.Tensor:
        """The factor for the GEMM's own input. A zero in the smoothing leaves it not finite."""
        down = self.down.to(device)
        return down if self.smoothing is None else down / self.smoothing.to(device, torch.float32)[:, None]

    def prepared(self, kind: Hashable, device: torch.device, prepare: Callable[[], Prepared]) -> Prepared | None:
        """What `prepare` gave on the first call, which may wait for the card. A branch belongs to one weight."""
        known: dict[Any, Any] = _prepared.setdefault(self.gains, {})
        if (kind, device) not in known:
            with devices.lasting_allocations():
                known[kind, device] = None if devices.is_capturing(device) else prepare()
        return known[kind, device]

    def add_to(self, y: torch.Tensor, x: torch.Tensor) -> None:
        add_beside(y, x, self.down, at_step(self.gains, self.step), self.up)
        self.way = BESIDE
