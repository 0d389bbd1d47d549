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


def _tile_sums(values: torch.Tensor, tile: Tile) -> torch.Tensor:
    """[C, rows, columns] to [C, tiles down, tiles across]. Edge tiles may be short."""
    size = min(tile[0], values.shape[1]), min(tile[1], values.shape[2])
    return F.avg_pool2d(values, size, ceil_mode=True, divisor_override=1)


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
    def _parts(self) -> list[torch.Tensor]:
        """log|code| = row mean + column mean + rest. Each part is [2, rows, columns]: values, and 1 where they count.

        Rows and columns differ in size by themselves, so each part has a variance of its own.
        """
        counted = (self._magnitudes > 0).float()
        rest, parts = torch.where(self._magnitudes > 0, self._magnitudes.log(), 0), []
        rest = (rest - rest.sum() / counted.sum().clamp(min=1)) * counted
        for axis in (1, 0):
            counts = counted.sum(axis, keepdim=True)
            means = rest.sum(axis, keepdim=True) / counts.clamp(min=1)
            parts.append(torch.stack([means, counts.sign()]))
            rest = (rest - means) * counted
        return [*parts, torch.stack([rest, counted])]

    def log_likelihood(self, tile: Tile) -> float:
        """How well one mean for each tile explains the codes: the sum over the parts of -n/2 log(1 - R^2)."""
        total = 0.0
        for part in self._parts:
            sums, counts = _tile_sums(part, tile).double()
            count, spread = float(part[1].sum()), float(part[0].double().square().sum())
            if spread > 1e-6 and count > counts.count_nonzero():
                explained = float((sums.square() / counts.clamp(min=1)).sum()) / spread
                total -= count / 2 * math.log(max(1 - explained, 1e-6))
        return total
