"""MXFP8. Its scales are powers of two, which all give the same rounding error, so there is nothing to search."""

import torch

from ..formats import CODE_MAX, MXFP8
from ..packed import PackedWeight
from ..scheme import Scheme
from ..swizzle import swizzle
from .blocks import as_blocks, block_peaks, row_chunks, scale_for
from .codes import encode_, power_of_two_above, round_

GROUP = MXFP8.group


def fitting_scales(peaks: torch.Tensor, codes: str) -> torch.Tensor:
    return power_of_two_above(scale_for(peaks, CODE_MAX[codes]))


def encode_e8m0(scales: torch.Tensor) -> torch.Tensor:
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def quantize_mxfp8(weight: torch.Tensor, scheme: Scheme, *_: object) -> PackedWeight:
    outputs, inputs = MXFP8.padded_shape(scheme.shape)
    qdata = torch.zeros((outputs, inputs), dtype=torch.uint8, device=weight.device)
    grid = qdata.new_zeros((outputs, inputs // GROUP))
    for rows in row_chunks(weight):
        blocks = as_blocks(weight[rows], GROUP)
        scales = fitting_scales(block_peaks(blocks.abs()), "e4m3")
        grid[rows] = encode_e8m0(scales)
        qdata[rows] = encode_(round_(blocks.div_(scales[..., None]), "e4m3"), "e4m3").flatten(1)
    return PackedWeight(scheme, qdata, qdata.new_ones((1, 1), dtype=torch.float32), swizzle(grid))
