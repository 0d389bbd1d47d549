"""LoRAs as a low-rank product beside the quantized GEMM, so that the packed weight never has to hold them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from comfy_kitchen.float_utils import roundup

from ..cpu import add_low_rank
from .adapter import Adapter

_RANK_STEP = 8  # cuBLAS uses tensor cores only for multiples of this.


def at_step(table: torch.Tensor, step: torch.Tensor | None) -> torch.Tensor:
    """The table's row for this sampling step. The last row holds for all later steps."""
    if step is None or len(table) == 1:
        return table[:1]
    return table.index_select(0, step.to(table.device).clamp(max=len(table) - 1).reshape(1))


class SideBranch(NamedTuple):
    """`(x @ down * gains[step]) @ up`: all of a layer's LoRAs, stacked along the rank, as the kernels take them."""

    down: torch.Tensor  # [K, rank]
    up: torch.Tensor  # [rank, N]
    gains: torch.Tensor  # [steps, rank], float32. Never edited: kernels keep what they prepare by this tensor.
    step: torch.Tensor | None = None  # A tensor, so that a schedule causes no recompilation.

    @classmethod
    def of(
        cls, adapters: Sequence[Adapter], shape: tuple[int, int], device: torch.device, dtype: torch.dtype
    ) -> SideBranch:
        return cls(*stack_factors(adapters, shape, device, dtype), stack_gains(adapters, device))

    def at(self, step: torch.Tensor | None) -> SideBranch:
        return SideBranch(self.down, self.up, self.gains, step)

    def add_to(self, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Adds the branch of `x` [..., K] to `y` [..., N], in place. Under autocast their dtypes may differ."""
        outputs = y.reshape(-1, y.shape[-1])
        x, down, up = (tensor.to(y.device, y.dtype) for tensor in (x.reshape(-1, x.shape[-1]), self.down, self.up))
        gains = at_step(self.gains, self.step).to(y.device)
        if y.is_cpu and not torch.compiler.is_compiling() and not y.requires_grad:
            add_low_rank(outputs, x, down, gains, up)  # torch's 16-bit matmul is emulated on many CPUs.
        else:
            outputs.addmm_((x @ down).mul_(gains), up)
        return outputs.view(y.shape)


def stack_factors(
    adapters: Sequence[Adapter], shape: tuple[int, int], device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """A branch's `down` and `up`, from adapters whose forms are `LowRank`s."""
    rank = roundup(sum(adapter.form.stacked_rank for adapter in adapters), _RANK_STEP)
    down = torch.zeros((shape[1], rank), device=device, dtype=dtype)
    up = torch.zeros((rank, shape[0]), device=device, dtype=dtype)
    start = 0
    for adapter in adapters:
        factors, _ = adapter.form.as_low_rank()
        ranks = slice(start, start + factors.stacked_rank)
        down[adapter.columns, ranks] = factors.down.to(device).t()
        up[ranks, adapter.rows] = factors.up.to(device).t()
        start = ranks.stop
    return down, up


def stack_gains(adapters: Sequence[Adapter], device: torch.device) -> torch.Tensor:
    """A branch's `gains`. They are apart from its factors, so that a new strength moves no factor."""
    steps = max(len(adapter.strengths) for adapter in adapters)
    table = [
        [adapter.alpha * adapter.strengths[min(step, len(adapter.strengths) - 1)] for adapter in adapters]
        for step in range(steps)
    ]
    ranks = torch.tensor([adapter.form.stacked_rank for adapter in adapters])
    gains = torch.tensor(table, dtype=torch.float32).repeat_interleave(ranks, dim=1)
    return F.pad(gains, (0, -gains.shape[1] % _RANK_STEP)).to(device)
