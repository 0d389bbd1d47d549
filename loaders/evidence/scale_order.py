"""Whether block scales are swizzled or in row order: from their shape where that tells, else from a sample."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice

import torch

from ...ops.decode import code_table
from ...ops.swizzle import TILE_ROWS, unswizzle
from ..checkpoint import Notice
from ..stored.grouped import Grouped
from ..stored.layer import StoredFile

_MOST_SAMPLES = 96  # Each is 128 rows of one layer.
_MOST_BYTES = 4 << 20
_MOST_GROUPS = 128  # Of each sampled row.
_WIDEST_ROW = 1 << 16
# How far one order must be ahead of the other, in standard errors of a correlation.
CLEAR_LEAD = 6.0
LIKELY_LEAD = 3.0
_MOST_UNSCALED = 0.2  # An order that puts zero scales on a larger share of the codes has put padding there.
_EMPTY = 2.0**-126  # e8m0 has no zero, so empty blocks get its lowest values.


def _correlation(scales: torch.Tensor, magnitudes: torch.Tensor) -> float | None:
    """Of the logarithms, without row and column means, over the blocks that are not empty. None rules an order out."""
    valid = (scales > _EMPTY) & scales.isfinite() & (magnitudes > 0)
    if ((scales <= _EMPTY) & (magnitudes > 0)).sum() > _MOST_UNSCALED * (magnitudes > 0).sum():
        return None
    centred = []
    for values in (scales, magnitudes):
        logs = torch.where(valid, values.log(), 0)
        for axis in (1, 0):
            logs = (logs - logs.sum(axis, keepdim=True) / valid.sum(axis, keepdim=True).clamp(min=1)) * valid
        centred.append(logs)
    norms = [float(logs.norm()) for logs in centred]
    return float((centred[0] * centred[1]).sum()) / (norms[0] * norms[1]) if min(norms) > 1e-2 else 0.0


def _sample(item: Grouped, row: int) -> tuple[float, float, int]:
    """The correlation in row order, that in swizzled order, and the number of blocks behind them."""
    files, cpu, size = item.layer.source.files, torch.device("cpu"), item.format.group
    groups = min(item.stored_shape[1] // size, _MOST_GROUPS)
    if not groups or item.stored_shape[1] > _WIDEST_ROW:
        return 0.0, 0.0, 0
    codes = files.sample(item.codes, TILE_ROWS * item.codes.shape[1], row * item.codes.shape[1]).view(TILE_ROWS, -1)
    table = code_table(item.code_name, cpu)
    values = table[codes[:, : groups * size // table[0].numel()].long()]
    magnitudes = values.reshape(TILE_ROWS, groups, size).abs().mean(2)
    stored = files.sample(item.scales, TILE_ROWS * item.grid[1], row * item.grid[1]).view(TILE_ROWS, -1)
    table = code_table(item.format.scale_codes, cpu)
    linear, swizzled = (
        _correlation(table[grid[:, :groups].long()], magnitudes) for grid in (stored, unswizzle(stored))
    )
    if linear is None or swizzled is None:
        linear, swizzled = -float(linear is not None), -float(swizzled is not None)
    return linear, swizzled, int((magnitudes > 0).sum())


def _places(items: list[Grouped]) -> Iterator[tuple[Grouped, int]]:
    """Layers and first rows to sample, spread over the file. A trained model is decided by the first."""
    spread = items[:: -(-len(items) // _MOST_SAMPLES) or 1]
    rows = range(0, _MOST_SAMPLES * TILE_ROWS, TILE_ROWS)
    budget = _MOST_BYTES
    for item, row in islice(((i, row) for row in rows for i in spread if row < i.stored_shape[0]), _MOST_SAMPLES):
        yield item, row
        budget -= TILE_ROWS * item.codes.shape[1]
        if budget <= 0:
            return


def find_order(items: list[Grouped], lead: float = CLEAR_LEAD) -> tuple[bool | None, str]:
    """Whether these layers' scales are swizzled (None where nothing tells), and the reason as a clause."""
    proofs = {item.fits(swizzled=True) for item in items if item.fits(swizzled=True) != item.fits(swizzled=False)}
    if proofs == {False}:
        return False, "a scale grid is not padded to 128 by 4, so the scales are in row order"
    if proofs == {True}:
        return True, "a scale grid is padded to 128 by 4, so the scales are swizzled"
    # A block with an outlier has a large scale and small codes, so the right order correlates negatively.
    either = [item for item in items if item.fits(swizzled=True) and item.fits(swizzled=False)]
    linear = swizzled = 0.0
    count = 0
    seen = set()
    for item, row in _places(either):
        in_rows, in_tiles, blocks = sample = _sample(item, row)
        if sample in seen:  # A copy of a layer repeats its noise, and is no further evidence.
            continue
        seen.add(sample)
        linear, swizzled, count = linear + in_rows * blocks, swizzled + in_tiles * blocks, count + blocks
        better, worse = sorted((linear, swizzled))
        # The wrong order stays near zero. In a smooth table, such as one of sines, the right one is far above it.
        if worse - better > lead * math.sqrt(count) and better < -2 * abs(worse):
            order = "swizzled" if swizzled < linear else "in row order"
            figures = f"correlation {linear / count:.2f} in row order, {swizzled / count:.2f} swizzled"
            return swizzled < linear, f"a sample shows that the scales are {order} ({figures})"
    return None, "a sample does not clearly show the scales' order"


def order_of(item: Grouped, likely: bool) -> bool:
    """The file's order, unless this layer's own shape rules it out."""
    return likely if item.fits(likely) else not likely


def _words(swizzled: bool) -> str:
    return "swizzled" if swizzled else "in row order"


def tested_order(items: list[Grouped], source: StoredFile, expected: bool, witness: str) -> bool:
    """Whether the scales are swizzled. Names and headers get copied, so shapes and a sample outrank the `witness`."""
    found, why = find_order(items)
    if found is None:
        source.evidence.append(f"Going by {witness}, the scales are {_words(expected)}.")
        return expected
    source.evidence.append(f"{why[0].upper()}{why[1:]}.")
    if found != expected:
        message = f"Going by {witness} the scales would be {_words(expected)}, but {why}. They are read that way."
        source.warnings.append(Notice(message, "If the output is noise, use another version of the model."))
    return found


def contradiction(items: list[Grouped], swizzled: bool, witness: str) -> str:
    """A sentence if the data disagrees with a `witness` on the scales' order, else nothing."""
    found, why = find_order(items)
    if found is None or found == swizzled:
        return ""
    return f"Going by {witness} the scales are {_words(swizzled)}, but {why}."


def require_swizzled(items: list[Grouped], source: StoredFile, witness: str) -> None:
    """For layers that can only be swizzled. The dialect option overrules the sample."""
    if cause := contradiction(items, True, witness):
        if source.dialect == "auto":
            raise items[0].layer.error(
                cause, 'Use another version of the model, or set dialect to "comfyui" to try it.'
            )
        source.warnings.append(Notice(cause, "If the output is noise, use another version of the model."))
