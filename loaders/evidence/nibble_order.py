"""Which half of a byte holds the even column, from a feed-forward's two layers.

The wrong order only exchanges neighbouring columns, so one layer cannot show it. But training ties the size of each
row of the first layer, a, to the size of the second layer's column that it feeds, b. Over pairs of neighbours,
corr(a0 + a1, b0 + b1) gives the sign of that tie in either order. corr(a0 - a1, b0 - b1) has the same sign in the
right order, and the opposite one in the wrong order.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import torch

from ...ops.decode import code_table
from ...ops.swizzle import TILE_ROWS, unswizzle
from ..stored.grouped import Grouped

_BLOCK = re.compile(r"(.*?\.[0-9]+\.[a-zA-Z]*)")  # With the start of a module's name, such as img or txt.
_MOST_PAIRS = 12
_CHANNELS = 512  # Sampled from each pair of layers.
_LEAD = 6.0  # In standard errors.


def _feed_forwards(items: list[Grouped]) -> Iterator[tuple[Grouped, Grouped]]:
    """Layers of one block with shapes [F, D] and [D, F], where F > D. A fused gate makes the first [2F, D]."""
    widening = {}
    for item in items:
        if (block := _BLOCK.match(item.layer.name)) and item.stored_shape[0] > item.stored_shape[1]:
            widening[block[1], item.stored_shape] = item
    for item in items:
        if block := _BLOCK.match(item.layer.name):
            width, hidden = item.stored_shape
            first = widening.get((block[1], (hidden, width))) or widening.get((block[1], (2 * hidden, width)))
            if first and hidden > width:
                yield first, item


def _log_energies(item: Grouped, rows: int, columns: int, axis: int) -> torch.Tensor:
    """log(mean(w^2)) along `axis` of the top left corner, read with the high nibble first and swizzled scales."""
    files, cpu, group = item.layer.source.files, torch.device("cpu"), item.format.group
    rows, columns = min(rows, item.stored_shape[0]), min(columns, item.stored_shape[1]) // group * group
    codes = files.sample(item.codes, rows * item.codes.shape[1]).view(rows, -1)[:, : columns // 2]
    stored = files.sample(item.scales, -(-rows // TILE_ROWS) * TILE_ROWS * item.grid[1]).view(-1, item.grid[1])
    scales = code_table(item.format.scale_codes, cpu)[unswizzle(stored)[:rows, : columns // group].long()]
    values = code_table(item.code_name, cpu)[codes.long()].view(rows, -1, group) * scales[..., None]
    return values.flatten(1).square().mean(axis).log()


def _correlation(first: torch.Tensor, second: torch.Tensor) -> float:
    return float(torch.corrcoef(torch.stack([first, second]))[0, 1].nan_to_num(0))


def is_low_nibble_first(items: list[Grouped]) -> bool | None:
    """For layers with swizzled scales. None if they do not clearly show it, as random weights do not."""
    usable = [item for item in items if item.fits(swizzled=True) and min(item.stored_shape) >= item.format.group]
    pairs = list(_feed_forwards(usable))
    score = variance = 0.0
    seen = set()
    for first, second in pairs[:: -(-len(pairs) // _MOST_PAIRS) or 1]:
        columns = _log_energies(second, TILE_ROWS, _CHANNELS, 0)
        both = torch.stack([_log_energies(first, len(columns), _CHANNELS, 1), columns]).view(2, -1, 2)
        both = both[:, both.isfinite().all(2).all(0)]  # Without padding and dead channels.
        if both.shape[1] < TILE_ROWS // 4:
            continue
        tie, agreement = _correlation(*both.sum(2)), _correlation(*(both[..., 0] - both[..., 1]))
        if (tie, agreement) in seen:  # A copy of a block repeats its noise.
            continue
        seen.add((tie, agreement))
        score += tie * agreement * both.shape[1]
        variance += tie**2 * both.shape[1]
    if abs(score) <= _LEAD * math.sqrt(variance):
        return None
    return score < 0
