"""Whether block scales are swizzled or in row order: from their shape where that tells, else from a sample."""

from __future__ import annotations

import math

import torch

from ...ops.decode import BLOCK_SCALE_CODES, code_table
from ...ops.scheme import GROUP_SIZE
from ...ops.swizzle import TILE_ROWS, unswizzle
from .canonical import Grouped, fp8_codes

_MOST_LAYERS = 12
_MOST_GROUPS = 128  # Of each sampled row.
_WIDEST_ROW = 1 << 16
_LEAD = 6.0  # How far one order must be ahead of the other, in standard errors of a correlation.
_MOST_UNSCALED = 0.2  # An order that puts zero scales on a larger share of the codes has put padding there.


def _correlation(scales: torch.Tensor, magnitudes: torch.Tensor) -> float:
    """Of the logarithms, without row and column means, over the blocks that are not empty."""
    valid = (scales > 0) & scales.isfinite() & (magnitudes > 0)
    if ((scales == 0) & (magnitudes > 0)).sum() > _MOST_UNSCALED * (magnitudes > 0).sum():
        return 1.0
    centred = []
    for values in (scales, magnitudes):
        logs = torch.where(valid, values.log(), 0)
        for axis in (1, 0):
            logs = (logs - logs.sum(axis, keepdim=True) / valid.sum(axis, keepdim=True).clamp(min=1)) * valid
        centred.append(logs)
    norms = [float(logs.norm()) for logs in centred]
    return float((centred[0] * centred[1]).sum()) / (norms[0] * norms[1]) if min(norms) > 1e-2 else 0.0


def _sample(item: Grouped) -> tuple[float, float, int]:
    """The correlation in row order, that in swizzled order, and the number of blocks behind them."""
    checkpoint, cpu, size = item.layer.source.checkpoint, torch.device("cpu"), GROUP_SIZE[item.layout]
    groups = min(item.stored_shape[1] // size, _MOST_GROUPS)
    if not groups or item.stored_shape[1] > _WIDEST_ROW:
        return 0.0, 0.0, 0
    codes = checkpoint.sample(item.codes, TILE_ROWS * item.codes.shape[1]).view(TILE_ROWS, -1)
    table = code_table("e2m1" if item.layout == "nvfp4" else fp8_codes(item.layer, item.codes), cpu)
    values = table[codes[:, : groups * size // table[0].numel()].long()]
    magnitudes = values.reshape(TILE_ROWS, groups, size).abs().mean(2)
    stored = checkpoint.sample(item.scales, TILE_ROWS * item.grid[1]).view(TILE_ROWS, -1)
    table = code_table(BLOCK_SCALE_CODES[item.layout], cpu)
    linear, swizzled = (
        _correlation(table[grid[:, :groups].long()], magnitudes) for grid in (stored, unswizzle(stored))
    )
    return linear, swizzled, int((magnitudes > 0).sum())


def find_order(items: list[Grouped]) -> tuple[bool | None, str]:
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
    for item in either[:: -(-len(either) // _MOST_LAYERS) or 1]:
        in_rows, in_tiles, blocks = _sample(item)
        linear, swizzled, count = linear + in_rows * blocks, swizzled + in_tiles * blocks, count + blocks
        better, worse = sorted((linear, swizzled))
        if worse - better > _LEAD * math.sqrt(count) and better < 2 * min(worse, 0):
            order = "swizzled" if swizzled < linear else "in row order"
            figures = f"correlation {linear / count:.2f} in row order, {swizzled / count:.2f} swizzled"
            return swizzled < linear, f"a sample shows that the scales are {order} ({figures})"
    return None, "a sample does not show the scales' order"


def order_of(item: Grouped, likely: bool) -> bool:
    """The file's order, unless this layer's own shape rules it out."""
    return likely if item.fits(likely) else not likely
