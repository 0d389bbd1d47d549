"""NVFP4, with a search among the e4m3 block scales around the absmax one.

The search rounds nothing. A table holds a value's squared error under every candidate, and `embedding_bag` adds up
each block's rows of it in one pass.
"""

from functools import cache

import torch
import torch.nn.functional as F

from ..decode import code_table, decode_rows
from ..formats import CODE_MAX, NVFP4
from ..packed import PackedWeight
from ..scheme import Scheme
from ..swizzle import swizzle
from .rounding import as_blocks, block_peaks, encode_, encode_nearest_e2m1_, fast_argmin, round_, row_chunks, scale_for

GROUP = NVFP4.group

_LARGEST_BYTE = 0x7E  # 448; the next is NaN.
_SMALLEST_SCALE = 2.0**-9
_FIRST_CANDIDATE, _CANDIDATES = -6, 16  # In e4m3 steps from the absmax scale. Eight steps double it.
_TOP_SCALE_FOR_SEARCH = 256.0  # Leaves the largest blocks room to try larger scales.
_ELEMENTS_FOR_GAIN, _LARGEST_GAIN = 1 << 20, 1.03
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
    levels = (
        magnitudes.mul_(_LEVELS_PER_UNIT).clamp_(max=_LEVELS - 1).int().add_(own[..., None] * _LEVELS).view(-1, GROUP)
    )
    weights = None if importance is None else importance.expand_as(magnitudes).reshape(-1, GROUP)
    errors = F.embedding_bag(levels, _error_table(own.device), mode="sum", per_sample_weights=weights)
    return fast_argmin(errors).view_as(own).add_(own).add_(_FIRST_CANDIDATE).clamp_(1, _LARGEST_BYTE)


def _values_of(scale_bytes: torch.Tensor) -> torch.Tensor:
    return code_table("e4m3", scale_bytes.device).index_select(0, scale_bytes.view(-1)).view(*scale_bytes.shape, 1)


def scale_bytes_for(blocks: torch.Tensor, search: bool, importance: torch.Tensor | None) -> torch.Tensor:
    """The scale of each group in [rows, groups, 16], whose values are in units of the tensor's scale."""
    magnitudes = blocks.abs()
    absmax_scales = block_peaks(magnitudes).div_(CODE_MAX["e2m1"]).clamp_(min=_SMALLEST_SCALE)
    own = encode_(round_(absmax_scales, "e4m3"), "e4m3").int()
    return _best_bytes(magnitudes.div_(_values_of(own)), own, importance) if search else own


def _gain(weight: torch.Tensor, packed: PackedWeight, peak: torch.Tensor) -> float:
    """What undoes the search's shrinkage. It is under 1%, but unlike noise it adds up from layer to layer."""
    rows = torch.arange(0, len(weight), -(-weight.numel() // _ELEMENTS_FOR_GAIN), device=weight.device)
    true, rounded = weight[rows].float() / peak, decode_rows(packed, rows, torch.float32) / peak
    # By `cumsum`, since the order of `sum` depends on the thread count.
    energy, kept = ((true * values).sum(1).cumsum(0)[-1].item() for values in (true, rounded))
    return energy / kept if 0 < kept < energy < kept * _LARGEST_GAIN else 1.0


def quantize_nvfp4(
    weight: torch.Tensor, scheme: Scheme, peak: torch.Tensor, search: bool, importance: torch.Tensor | None
) -> PackedWeight:
    outputs, inputs = NVFP4.padded_shape(scheme.shape)
    qdata = torch.zeros((outputs, inputs // 2), dtype=torch.uint8, device=weight.device)
    grid = qdata.new_zeros((outputs, inputs // GROUP))
    scale = scale_for(peak, CODE_MAX["e2m1"] * (_TOP_SCALE_FOR_SEARCH if search else CODE_MAX["e4m3"]))
    if importance is not None:
        importance = as_blocks(importance[None], GROUP)
    for rows in row_chunks(weight):
        blocks = as_blocks(weight[rows], GROUP).div_(scale)
        grid[rows] = scale_bytes = scale_bytes_for(blocks, search, importance)
        qdata[rows] = encode_nearest_e2m1_(blocks.div_(_values_of(scale_bytes)).flatten(1))
    packed = PackedWeight(scheme, qdata, scale.reshape(1, 1), swizzle(grid))
    if search:
        packed.scale = packed.scale * _gain(weight, packed, peak)
    return packed
