"""FP8 with a float scale for each block of any shape, and MXFP8.

Doubling a scale moves every code down one exponent and changes no rounding error. So the relative error of a value
depends only on its mantissa and the scale's, and one small table prices every bfloat16 scale at once. For the same
reason MXFP8, whose scales are powers of two, has nothing to search.
"""

from functools import cache

import torch
import torch.nn.functional as F

from ..formats import CODE_MAX, MXFP8
from ..packed import PackedWeight
from ..scheme import Scheme
from ..swizzle import swizzle
from .rounding import as_blocks, block_peaks, encode_, fast_argmin, power_of_two_above, round_, row_chunks, scale_for

_SCALE_MANTISSAS = 128  # All of bfloat16's, in which Musubi's format stores scales.
_VALUE_MANTISSA_BITS = 10  # All of float16's.


@cache
def _relative_errors(device: torch.device) -> torch.Tensor:
    """Squared, by the value's mantissa and the scale's."""
    values, scales = (
        1 + torch.arange(count, dtype=torch.float32, device="cpu") / count
        for count in (1 << _VALUE_MANTISSA_BITS, _SCALE_MANTISSAS)
    )
    ratios = values[:, None] / scales
    return (round_(ratios.clone(), "e4m3") / ratios - 1).square().to(device)


def _errors(blocks: torch.Tensor, peak: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
    """Each block's squared error under each scale mantissa."""
    dropped = 23 - _VALUE_MANTISSA_BITS
    mantissas = ((blocks.view(torch.int32) + (1 << dropped - 1)) >> dropped) & (1 << _VALUE_MANTISSA_BITS) - 1
    energy = (blocks / peak).square_()  # The squares of extreme weights would not fit a float.
    if importance is not None:
        energy *= importance
    table = _relative_errors(blocks.device)
    errors = F.embedding_bag(mantissas.flatten(0, 1), table, mode="sum", per_sample_weights=energy.flatten(0, 1))
    return errors.view(*blocks.shape[:2], -1)


def _scales(peaks: torch.Tensor, errors: torch.Tensor | None) -> torch.Tensor:
    smallest = scale_for(peaks, CODE_MAX["e4m3"])
    if errors is None:
        return smallest
    mantissas = 1 + fast_argmin(errors).float() / _SCALE_MANTISSAS
    return mantissas * power_of_two_above(smallest / mantissas)


def _band_scales(
    band: torch.Tensor, width: int, peak: torch.Tensor, search: bool, importance: torch.Tensor | None
) -> torch.Tensor:
    """The scales of rows that share them."""
    peaks = torch.zeros(-(-band.shape[1] // width), dtype=torch.float32, device=band.device)
    errors = peaks.new_zeros((len(peaks), _SCALE_MANTISSAS))
    for rows in row_chunks(band):
        blocks = as_blocks(band[rows], width)
        peaks = torch.maximum(peaks, block_peaks(blocks.abs()).amax(0))
        if search:
            errors += _errors(blocks, peak, importance).cumsum(0)[-1]  # The order of `sum` depends on the thread count.
    return _scales(peaks, errors if search else None)


def quantize_fp8(
    weight: torch.Tensor, scheme: Scheme, peak: torch.Tensor, search: bool, importance: torch.Tensor | None
) -> PackedWeight:
    height, width = scheme.block_shape
    if importance is not None:
        importance = as_blocks(importance[None], width)
    qdata = torch.empty(scheme.shape, dtype=torch.uint8, device=weight.device)
    if height == 1:
        scale = torch.empty(scheme.grid, dtype=torch.float32, device=weight.device)
    else:
        scale = torch.stack([_band_scales(band, width, peak, search, importance) for band in weight.split(height)])
    for rows in row_chunks(weight):
        blocks = as_blocks(weight[rows], width)
        if height == 1:
            scales = _scales(block_peaks(blocks.abs()), _errors(blocks, peak, importance) if search else None)
            scale[rows] = scales.bfloat16() if scheme.variant == "fp8-block" else scales
        blocks /= scale[torch.arange(rows.start, rows.stop, device=weight.device) // height, :, None]
        qdata[rows] = encode_(round_(blocks, "e4m3"), "e4m3").flatten(1)[:, : scheme.shape[1]]
    return PackedWeight(scheme, qdata, scale)


def fitting_scales(peaks: torch.Tensor, codes: str) -> torch.Tensor:
    return power_of_two_above(scale_for(peaks, CODE_MAX[codes]))


def encode_e8m0(scales: torch.Tensor) -> torch.Tensor:
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def quantize_mxfp8(weight: torch.Tensor, scheme: Scheme, *_: object) -> PackedWeight:
    outputs, inputs = MXFP8.padded_shape(scheme.shape)
    qdata = torch.zeros((outputs, inputs), dtype=torch.uint8, device=weight.device)
    grid = qdata.new_zeros((outputs, inputs // MXFP8.group))
    for rows in row_chunks(weight):
        blocks = as_blocks(weight[rows], MXFP8.group)
        scales = fitting_scales(block_peaks(blocks.abs()), "e4m3")
        grid[rows] = encode_e8m0(scales)
        qdata[rows] = encode_(round_(blocks.div_(scales[..., None]), "e4m3"), "e4m3").flatten(1)
    return PackedWeight(scheme, qdata, qdata.new_ones((1, 1), dtype=torch.float32), swizzle(grid))
