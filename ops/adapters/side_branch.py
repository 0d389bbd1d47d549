"""LoRAs as a low-rank product beside the quantized GEMM, so that the packed weight never has to hold them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..kernels import cpu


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
        rank = sum(term.down.shape[0] for term in terms)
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
            self.gains = torch.tensor(table, dtype=torch.float32).repeat_interleave(ranks, dim=1).to(self.down.device)
            self._strengths = table

    def add_to(self, y: torch.Tensor, x: torch.Tensor, step: torch.Tensor | None = None) -> torch.Tensor:
        """Adds the branch to `y` in place. `step` is a tensor so that a schedule causes no recompilation."""
        gains = self.gains
        if step is not None and gains.shape[0] > 1:
            gains = gains.index_select(0, step.to(gains.device).clamp(max=gains.shape[0] - 1).reshape(1))
        inputs, outputs = x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])
        down, gains, up = self.down.to(x.device, x.dtype), gains[:1].to(x.device), self.up.to(x.device, x.dtype)
        if x.is_cpu and not torch.compiler.is_compiling() and not y.requires_grad:
            cpu.add_low_rank(outputs, inputs, down, gains, up)  # torch's 16-bit matmul is emulated on many CPUs.
        else:
            outputs.addmm_((inputs @ down).mul_(gains), up)
        return outputs.view(y.shape)
