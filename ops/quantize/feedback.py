"""Rounding with error feedback, as in GPTQ: each column's error is made up for by the columns still to be rounded.

GPTQ factors the inputs' whole matrix of second moments. Here that matrix is of low rank plus a diagonal, so all that
earlier columns leave to later ones is their error along those few directions. That takes a twentieth of the work at
a video model's widths, and no matrix as large as the weight.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F

from ..decode import code_table
from ..packed import PackedWeight
from ..swizzle import swizzle, unswizzle
from .nvfp4 import scale_bytes_for
from .rounding import encode_, round_, row_chunks

_BATCH = 128  # Columns whose effect on the rest is one matrix product.
_RUN = 16  # Columns of a batch that pass their errors on one by one.
# Other prompts will differ from the calibration, so each channel is taken to carry some independent energy as well.
# With less, a language model did worse on text of another kind than it does with no feedback at all.
_DAMPING_BY_MEAN, _DAMPING_BY_OWN = 0.02, 0.3
_MOST_ENERGY = 8  # Of one channel, in layers full of ordinary ones. Near 1 / _DAMPING_BY_MEAN, it would drown them.


@dataclass(frozen=True)
class _Batch:
    columns: torch.Tensor
    directions: torch.Tensor  # [rank, columns]
    correction: torch.Tensor  # [columns, rank]: from the error so far along each direction, to the best answer here.
    spread: torch.Tensor  # [columns, columns]: how much of a column's error each later one takes over.
    cost: torch.Tensor  # [columns]: of a squared error, once later columns have made up for what they can.


def _order(energy: torch.Tensor, group: int, sort_within: bool) -> torch.Tensor:
    """The strongest columns first, while many are left to make up for them. Those that share a scale stay together."""
    grouped = energy.view(-1, group)
    firsts = torch.arange(0, len(energy), group, device=energy.device)
    within = torch.arange(group, device=energy.device)
    if sort_within:
        within = grouped.argsort(dim=1, descending=True, stable=True)
    return (within + firsts[:, None])[grouped.sum(1).argsort(descending=True, stable=True)].flatten()


def _without_massive_channels(energy: torch.Tensor) -> torch.Tensor:
    """Caps the energy of any channel that dwarfs all the others together.

    Transformers put values thousands of times the rest into a few channels of one token. The least squared error would
    bend every weight for that token's sake, and leave all other tokens far worse off than plain rounding does.
    """
    ordinary = energy[energy > 0].quantile(0.75)
    return energy.clamp(max=ordinary * len(energy) * _MOST_ENERGY)


def plan_batches(
    mean_square: torch.Tensor,
    correlated: torch.Tensor,
    width: int,
    group: int,
    device: torch.device,
    rotate: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> list[_Batch]:
    """Planned from the last to the first, since each depends on what those after it can absorb.

    `rotate` maps each `group` of channels, along the last axis, into the basis in which the weight is rounded.
    """
    padding = (0, width - len(mean_square))
    energy = _without_massive_channels(mean_square.cpu().double())
    energy = F.pad(energy / energy.mean(), padding)
    directions = F.pad(correlated.cpu().double(), padding) * energy.sqrt()
    remainder = (energy - directions.square().sum(0)).clamp(min=0) + _DAMPING_BY_OWN * energy + _DAMPING_BY_MEAN
    unabsorbed = torch.eye(len(directions), dtype=torch.float64, device="cpu")
    batches = []
    order = _order(energy, group, sort_within=rotate is None)
    for columns in reversed(order.split(max(_BATCH, group))):
        own, independent = directions[:, columns], remainder[columns].diag()
        if rotate is not None:
            own, independent = rotate(own), rotate(rotate(independent).T)
        reach = own.T @ unabsorbed
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(reach @ own + independent))
        correction = inverse @ reach
        unabsorbed -= reach.T @ correction
        factor = torch.linalg.cholesky(inverse, upper=True)
        pivots = factor.diagonal()
        parts = (own, correction, factor / pivots[:, None], pivots**-2)
        batches.append(_Batch(columns.to(device), *(part.float().to(device) for part in parts)))
    return batches[::-1]


class Grid(Protocol):
    """The values that a format can hold."""

    def start_run(self, columns: torch.Tensor, values: torch.Tensor, cost: torch.Tensor) -> None:
        """Called with the next 16 columns [16, rows], whose scales may be chosen now that feedback has moved them."""

    def round(self, place: int, value: torch.Tensor, code: torch.Tensor) -> torch.Tensor:
        """Rounds the run's column at `place` into `code`, and returns what those codes are worth."""


class _FloatGrid:
    """What a code of 1 is worth in each place, in units of the weight's peak. Tensors are [columns, rows]."""

    def __init__(self, plain: PackedWeight, peak: torch.Tensor, search: bool) -> None:
        self.scheme, self.search = plain.scheme, search
        rows = self.scheme.shape[0]
        self.scale = (plain.scale / peak).repeat_interleave(self.scheme.block_shape[0], 0)[:rows].T.contiguous()
        self.scale_bytes = None if plain.block_scale is None else unswizzle(plain.block_scale).T.contiguous()

    def start_run(self, columns: torch.Tensor, values: torch.Tensor, cost: torch.Tensor) -> None:
        self._run_steps = self._steps(columns, values, cost)

    def round(self, place: int, value: torch.Tensor, code: torch.Tensor) -> torch.Tensor:
        step = self._run_steps[place]
        return round_(torch.div(value, step, out=code), self.scheme.codes) * step

    def _steps(self, columns: torch.Tensor, values: torch.Tensor, cost: torch.Tensor) -> torch.Tensor:
        format, rows = self.scheme.format, self.scheme.shape[0]
        steps = self.scale[(columns // self.scheme.block_shape[1]).clamp(max=len(self.scale) - 1)]
        if self.scale_bytes is None:
            return steps
        groups = columns // format.group
        if format.scale_codes == "e4m3":
            chosen = scale_bytes_for((values / steps).T.contiguous()[:, None], self.search, cost)
            self.scale_bytes[groups[:1], :rows] = chosen.T.to(torch.uint8)
        table = code_table(format.scale_codes, steps.device)
        return steps * table[self.scale_bytes[groups[:1], :rows].int()]


def _round_batch_(targets: torch.Tensor, batch: _Batch, grid: Grid) -> torch.Tensor:
    """Returns the codes, and leaves their values in `targets`."""
    codes = torch.empty_like(targets)
    for start in range(0, len(targets), _RUN):
        run, later = slice(start, start + _RUN), slice(start + _RUN, None)
        values, spread = targets[run], batch.spread[run, run]
        grid.start_run(batch.columns[run], values, batch.cost[run])
        results = []
        for place, (value, code) in enumerate(zip(values, codes[run], strict=True)):
            results.append(grid.round(place, value, code))
            values[place + 1 :].addr_(spread[place, place + 1 :], value.sub_(results[-1]), alpha=-1)
        targets[later].addmm_(batch.spread[run, later].T, values, alpha=-1)
        torch.stack(results, out=values)
    return codes


def round_with_feedback(
    read: Callable[[torch.Tensor], torch.Tensor], batches: list[_Batch], grid: Grid, rows: int
) -> torch.Tensor:
    """All codes as [columns, rows], in float16, which holds each exactly. `read(columns)` gives values likewise."""
    device, width = batches[0].columns.device, sum(len(batch.columns) for batch in batches)
    codes = torch.empty((width, rows), dtype=torch.float16, device=device)
    drift = torch.zeros((len(batches[0].directions), rows), dtype=torch.float32, device=device)
    for batch in batches:
        original = read(batch.columns)
        values = torch.addmm(original, batch.correction, drift, alpha=-1)
        codes[batch.columns] = _round_batch_(values, batch, grid).half()
        drift.addmm_(batch.directions, values.sub_(original))
    return codes


def apply_feedback(
    weight: torch.Tensor,
    plain: PackedWeight,
    peak: torch.Tensor,
    mean_square: torch.Tensor,
    directions: torch.Tensor,
    search: bool,
) -> PackedWeight:
    """`weight` rounded again in the scheme and under the float scales of `plain`, for the least error in its output."""
    scheme, grid = plain.scheme, _FloatGrid(plain, peak, search)
    (rows, inputs), width = scheme.shape, plain.padded_shape[1]

    def read(columns: torch.Tensor) -> torch.Tensor:
        values = weight.index_select(1, columns.clamp(max=inputs - 1)).T.float().contiguous().div_(peak)
        return values.mul_((columns < inputs)[:, None])

    batches = plan_batches(mean_square, directions, width, scheme.format.group, weight.device)
    codes = round_with_feedback(read, batches, grid, rows)
    qdata = torch.zeros_like(plain.qdata)
    for chunk in row_chunks(weight, 1 << 20):
        qdata[chunk] = encode_(codes[:, chunk].T.contiguous().float(), scheme.codes)
    block_scale = None if grid.scale_bytes is None else swizzle(grid.scale_bytes.T.contiguous())
    return replace(plain, qdata=qdata, block_scale=block_scale)
