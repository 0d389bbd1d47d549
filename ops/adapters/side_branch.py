"""LoRAs as a low-rank product beside the quantized GEMM, so that the packed weight never has to hold them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..swizzle import round_up
from .branch_call import at_step, with_branch

_RANK_STEP = 8  # cuBLAS uses tensor cores only for multiples of this.


@dataclass(frozen=True, eq=False)
class LowRank:
    """One LoRA's factors. `up @ down` lands in the weight at (`row`, `column`), for slices of fused layers."""

    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank]
    row: int = 0
    column: int = 0

    def is_same(self, other: LowRank) -> bool:
        return self.down is other.down and self.up is other.up and (self.row, self.column) == (other.row, other.column)


class SideBranch:
    """Any number of LoRAs, stacked along the rank. Strengths stay apart, so changing one moves no factor."""

    def __init__(
        self, terms: Sequence[LowRank], shape: tuple[int, int], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.terms = tuple(terms)
        self.rank = sum(term.down.shape[0] for term in terms)
        rank = round_up(self.rank, _RANK_STEP)
        self.down = torch.zeros((shape[1], rank), device=device, dtype=dtype)
        self.up = torch.zeros((rank, shape[0]), device=device, dtype=dtype)
        self.gains = torch.zeros((1, rank), device=device, dtype=torch.float32)
        start = 0
        for term in terms:
            ranks = slice(start, start + term.down.shape[0])
            self.down[term.column : term.column + term.down.shape[1], ranks] = term.down.to(device).t()
            self.up[ranks, term.row : term.row + term.up.shape[0]] = term.up.to(device).t()
            start = ranks.stop
        self._strengths: list[list[float]] = []

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes

    def holds(self, terms: Sequence[LowRank], device: torch.device, dtype: torch.dtype) -> bool:
        if (self.down.device.type, self.down.dtype) != (device.type, dtype) or len(terms) != len(self.terms):
            return False
        same_card = device.index is None or self.down.device.index in (None, device.index)
        return same_card and all(mine.is_same(theirs) for mine, theirs in zip(self.terms, terms, strict=True))

    def set_strengths(self, strengths: Sequence[Sequence[float]]) -> None:
        """For each term, its strength at each sampling step. The last value holds for all later steps."""
        steps = max(len(schedule) for schedule in strengths)
        table = [[schedule[min(step, len(schedule) - 1)] for schedule in strengths] for step in range(steps)]
        if table != self._strengths:
            ranks = torch.tensor([term.down.shape[0] for term in self.terms])
            gains = torch.tensor(table, dtype=torch.float32).repeat_interleave(ranks, dim=1)
            # A new tensor each time: what a kernel has prepared for the old strengths goes with the old one.
            self.gains = F.pad(gains, (0, len(self.up) - self.rank)).to(self.down.device)
            self._strengths = table

    def forget_weight(self) -> None:
        """For when the layer gets another weight, which what a kernel has prepared would not fit."""
        self.gains = self.gains.clone()

    def add_to(self, y: torch.Tensor, x: torch.Tensor, step: torch.Tensor | None = None) -> torch.Tensor:
        """Adds the branch to `y` in place. `step` is a tensor so that a schedule causes no recompilation."""
        return with_branch(y, x, self.down, at_step(self.gains, step), self.up)
