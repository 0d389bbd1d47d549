"""Blackwell's NVFP4 GEMM, through comfy-kitchen: its CUDA backend if that is on, and torch's scaled matmul if not."""

import comfy_kitchen
import torch
import torch.nn.functional as F

from ..formats import NVFP4
from ..packed import PackedWeight
from ..swizzle import round_up
from .backend import Backend, Quantizing
from .operands import (
    ALIGNMENT,
    E4M3,
    cropped,
    dense,
    in_slices,
    input_scaling,
    output_scales,
    padded,
    padded_bias,
)


@in_slices
def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    assert weight.block_scale is not None
    # cuBLAS wants K in multiples of 32. The block scales are padded to 64 columns already.
    outputs, inputs = weight.padded_shape[0], round_up(weight.padded_shape[1], 32)
    codes = padded(weight.qdata, (outputs, inputs // 2))
    shape = round_up(len(x), ALIGNMENT), inputs
    x_codes, x_scale, x_groups = backend.quantize(x, Quantizing(NVFP4, shape, *input_scaling(weight)))
    assert x_scale is not None and x_groups is not None
    groups = x_groups.view(E4M3), dense(weight.block_scale).view(E4M3)
    bias = padded_bias(bias, outputs)

    # Scales go in as the two tensor scales: kitchen's eager backend ignores `alpha`. Before torch 2.10 that backend
    # applies them only after rounding to the output dtype, and the CUDA backend has no float32 output.
    takes_dtype = x.dtype == torch.bfloat16 or (x.dtype == torch.float16 and hasattr(F, "scaled_mm"))
    if takes_dtype and x_scale.numel() == weight.scale.numel() == 1:
        scales = x_scale.reshape(()), dense(weight.scale).reshape(())
        y = comfy_kitchen.scaled_mm_nvfp4(x_codes, codes, *scales, *groups, bias=bias, out_dtype=x.dtype)
    else:
        one = x_scale.new_ones(())
        y = comfy_kitchen.scaled_mm_nvfp4(x_codes, codes, one, one, *groups, out_dtype=torch.bfloat16)[: len(x)]
        if x.dtype == torch.float32:
            y = y.float()
        y = backend.rescale(y, x_scale, output_scales(weight, outputs), bias, x.dtype)
    return cropped(y, x, weight)
