"""NVFP4, with a search among the e4m3 block scales around the absmax one.

The search rounds nothing. A table holds a value's squared error under every candidate, and `embedding_bag` adds up
each block's rows of it in one pass.
"""

from functools import cache

import torch
import torch.nn.functional as F

from ..decode import code_table
from ..formats import CODE_MAX, NVFP4
from ..packed import PackedWeight
from ..scheme import Scheme
from ..swizzle import swizzle
from .blocks import as_blocks, block_peaks, least, row_chunks
from .codes import encode_, encode_nearest_e2m1_, round_

GROUP = NVFP4.group

_LARGEST_BYTE = 0x7E  # 448; the next is NaN.
_SMALLEST_SCALE = 2.0**-9
_FIRST_CANDIDATE, _CANDIDATES = -6, 16  # In e4m3 steps from the absmax scale. Eight steps double it.
_TOP_SCALE_FOR_SEARCH = 256.0  # Leaves the largest blocks room to try larger scales.
_LEVELS_PER_UNIT = 64
_LEVELS = 10 * _LEVELS_PER_UNIT  # A subnormal scale can be rounded down by a third, which makes a block's peak 9.


@cache
def _error_table(device: torch.device) -> torch.Tensor:
    """[absmax scale's byte and level, candidate]: the squared error, in units of the absmax scale."""
    scales = code_table("e4m3", torch.device("cpu"))
    own = torch.arange(_LARGEST_BYTE + 1, device="cpu")[:, None]
    candidates = own + torch.arange(_FIRST_CANDIDATE, _FIRST_CANDIDATE + _CANDIDATES, device="cpu")
    ratios = (scales[candidates.clamp(1, _LARGEST_BYTE)] / scales[own.clamp(min=1)])[:, None, :]
    values = (torch.arange(_LEVELS, dtype=torch.float32, device="cpu")[:, None] + 0.5) / _LEVELS_PER_UNIT
    return round_(values / ratios, "e2m1").mul_(ratios).sub_(values).square_().flatten(0, 1).to(device)


def _best_bytes(magnitudes: torch.Tensor, own: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
    """`magnitudes` are in units of the absmax scales, whose bytes are `own`."""
    levels = magnitudes.mul_(_LEVELS_PER_UNIT).int().add_(own[..., None] * _LEVELS).view(-1, GROUP)
    weights = None if importance is None else importance.expand_as(magnitudes).reshape(-1, GROUP)
    errors = F.embedding_bag(levels, _error_table(own.device), mode="sum", per_sample_weights=weights)
    return least(errors).view_as(own).add_(own).add_(_FIRST_CANDIDATE).clamp_(1, _LARGEST_BYTE)


def quantize_nvfp4(
    weight: torch.Tensor, scheme: Scheme, peak: torch.Tensor, search: bool, importance: torch.Tensor | None
) -> PackedWeight:
    outputs, inputs = NVFP4.padded_shape(scheme.shape)
    qdata = torch.zeros((outputs, inputs // 2), dtype=torch.uint8, device=weight.device)
    grid = qdata.new_zeros((outputs, inputs // GROUP))
    scale = peak / (CODE_MAX["e2m1"] * (_TOP_SCALE_FOR_SEARCH if search else CODE_MAX["e4m3"]))
    per_peak = 1 / (CODE_MAX["e2m1"] * scale)
    steps = code_table("e4m3", weight.device) * scale
    if importance is not None:
        importance = as_blocks(importance[None], GROUP)

    def steps_of(scale_bytes: torch.Tensor) -> torch.Tensor:
        return steps.index_select(0, scale_bytes.view(-1)).view(*scale_bytes.shape, 1)

    for rows in row_chunks(weight):
        blocks = as_blocks(weight[rows], GROUP)
        magnitudes = blocks.abs()
        absmax_scales = block_peaks(magnitudes).mul_(per_peak).clamp_(min=_SMALLEST_SCALE)
        scale_bytes = encode_(round_(absmax_scales, "e4m3"), "e4m3").int()
        if search:
            scale_bytes = _best_bytes(magnitudes.div_(steps_of(scale_bytes)), scale_bytes, importance)
        grid[rows] = scale_bytes
        qdata[rows] = encode_nearest_e2m1_(blocks.div_(steps_of(scale_bytes)).flatten(1))
    return PackedWeight(scheme, qdata, scale.reshape(1, 1), swizzle(grid))
