"""Where a weight's codes show the edges of its tiles.

Each tile was scaled by its own largest value. So each holds a top code, and the typical size of the codes steps up or
down at its edges.
"""

from __future__ import annotations

import math
from functools import cached_property

import torch
import torch.nn.functional as F

Tile = tuple[int, int]

_PATCHES = ((16, 16), (32, 32), (1, 64), (64, 1))
_FEWEST_PATCHES = 48
_WINDOW = 12
_MEDIAN_SQUARE = 0.455  # Of a standard normal value.


def _tile_sums(values: torch.Tensor, tile: Tile) -> torch.Tensor:
    """[C, rows, columns] to [C, tiles down, tiles across]. Edge tiles may be short."""
    size = min(tile[0], values.shape[1]), min(tile[1], values.shape[2])
    return F.avg_pool2d(values, size, ceil_mode=True, divisor_override=1)


def _clumping(part: torch.Tensor) -> float:
    """How many of a part's values count as one, since neighbours are alike. 1 if they are independent.

    It compares the sums of adjacent patches by their median difference, which the few edges of tiles do not move.
    """
    variance, ratios = part[0].square().sum() / part[1].sum(), [1.0]
    for patch in _PATCHES:
        sums, counts = _tile_sums(part, patch)
        scores = sums / counts.sqrt()
        steps = torch.cat([scores.diff(dim=axis).flatten() for axis in (0, 1)])
        if steps.isfinite().sum() >= _FEWEST_PATCHES and variance > 0:
            ratios.append(float(steps.square().nanmedian() / (2 * _MEDIAN_SQUARE * variance)))
    return max(ratios)


def _steps(means: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """[n]: z^2 of the difference between the few means before each place and the few from it on."""
    padded = F.pad(torch.stack([means * counted, counted]).double(), (_WINDOW, _WINDOW - 1))
    sums, counts = padded.unfold(1, _WINDOW, 1).sum(2)
    averages, variances = sums / counts, 1 / counts
    squares = (averages[_WINDOW:] - averages[:-_WINDOW]).square() / (variances[_WINDOW:] + variances[:-_WINDOW])
    # Usual steps, such as those between attention heads, set the scale. Few places lie near an edge.
    return (squares * _MEDIAN_SQUARE / squares.nanmedian().clamp(min=1e-12)).nan_to_num(0)


class CodeSample:
    """The magnitudes of a weight's first rows, as shares of the largest code.

    `is_coarse`: the scales were rounded up to powers of two, which leaves a tile's largest code anywhere in the upper
    half of the range. `is_cut`: more rows follow.
    """

    def __init__(self, magnitudes: torch.Tensor, is_coarse: bool, is_cut: bool) -> None:
        self._magnitudes = magnitudes.nan_to_num(0, 0, 0)
        self.is_coarse, self._is_cut = is_coarse, is_cut
        self._least_peak = 0.5 if is_coarse else 0.99  # A scale in bfloat16 can cost INT8 a step.

    def _peaks(self, tile: Tile) -> torch.Tensor:
        rows, columns = self._magnitudes.shape
        peaks = F.max_pool2d(self._magnitudes[None], (min(tile[0], rows), min(tile[1], columns)), ceil_mode=True)[0]
        return peaks[: rows // tile[0]] if self._is_cut else peaks

    def allows(self, tile: Tile) -> bool:
        """Whether each tile is all zeros or holds a top code."""
        peaks = self._peaks(tile)
        return bool(((peaks >= self._least_peak) | (peaks == 0)).all())

    def contradicts(self, tile: Tile) -> bool:
        """Whether some tile has no top code, although there are enough for all. A search for scales leaves fewer."""
        has_enough = (self._magnitudes >= self._least_peak).sum() >= self._peaks(tile).count_nonzero()
        return bool(has_enough) and not self.allows(tile)

    @cached_property
    def _parts(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """log|code| = row mean + column mean + rest. Rows and columns differ by themselves, so each is judged apart.

        Gives `_steps` of both means, and the rest as [2, rows, columns]: its values, and 1 where a code is not zero.
        """
        counted = (self._magnitudes > 0).float()
        rest, steps = torch.where(self._magnitudes > 0, self._magnitudes.log(), 0), []
        for axis in (1, 0):
            counts = counted.sum(axis, keepdim=True)
            means = rest.sum(axis, keepdim=True) / counts.clamp(min=1)
            steps.append(_steps(means.flatten(), counts.flatten().sign()))
            rest = (rest - means) * counted
        return steps[0], steps[1], torch.stack([rest, counted])

    @cached_property
    def _clumping(self) -> float:
        return _clumping(self._parts[2])

    def log_likelihood(self, tile: Tile) -> float:
        """z^2 / 2 for the steps at the tiles' edges, and -n/2 log(1 - R^2) for a mean of the rest in each tile."""
        row_steps, column_steps, rest = self._parts
        total = float(column_steps[tile[1] :: tile[1]].sum()) / 2
        if tile[0] > 1:
            total += float(row_steps[tile[0] :: tile[0]].sum()) / 2
        sums, counts = _tile_sums(rest, tile).double()
        count, spread = float(counts.sum()), float(rest[0].double().square().sum())
        if spread > 1e-6 and count > counts.count_nonzero():
            explained = float((sums.square() / counts.clamp(min=1)).sum()) / spread
            total -= count / self._clumping / 2 * math.log(max(1 - explained, 1e-6))
        return total
