"""128x128 tiles through cuBLAS's block-wise GEMM, which only Hopper has. Both axes are multiples of 128."""

import torch
import torch.nn.functional as F

from ..packed import PackedWeight
from ..swizzle import round_up
from .backend import Backend
from .operands import (
    ALIGNMENT,
    cropped,
    fp8_activations,
    fp8_codes,
    padded,
    padded_bias,
)


def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    (outputs, inputs), (row_tiles, tiles) = weight.scheme.shape, weight.scheme.grid
    tokens = round_up(len(x), ALIGNMENT)  # cuBLAS wants each column of either scale grid to start on 16 bytes.
    x_codes, x_scale = fp8_activations(x, weight, (tokens, inputs), backend, has_epilogue=True)
    x_scales = padded(x_scale.expand(len(x), 1), (tokens, 1)).view(1, tokens).repeat(tiles, 1)
    scales = padded(weight.scale, (row_tiles, round_up(tiles, 4))).view(-1).view(row_tiles, -1)
    y = F.scaled_mm(
        *(x_codes, fp8_codes(weight).t()),
        *(x_scales.t(), F.ScalingType.BlockWise1x128, scales.t(), F.ScalingType.BlockWise128x128),
        bias=padded_bias(bias, outputs),
        output_dtype=x.dtype,
    )
    return cropped(y, x, weight)
