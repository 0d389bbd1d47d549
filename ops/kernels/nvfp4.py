"""Blackwell's NVFP4 GEMM, through comfy-kitchen: its CUDA backend if that is on, and torch's scaled matmul if not."""

import comfy_kitchen
import torch
import torch.nn.functional as F

from ..packed import PackedWeight
from ..swizzle import round_up
from .operands import (
    ALIGNMENT,
    E2M1_MAX,
    E4M3,
    E4M3_MAX,
    Backend,
    cropped,
    dense,
    in_slices,
    is_per_token,
    output_scales,
    padded,
    padded_bias,
    peak_scale,
    static_scale,
)


@in_slices
def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    assert weight.block_scale is not None
    # cuBLAS wants K in multiples of 32. The block scales are padded to 64 columns already.
    outputs, inputs = weight.padded_shape[0], round_up(weight.padded_shape[1], 32)
    codes = padded(weight.qdata, (outputs, inputs // 2))
    if weight.scheme.activations == "static":
        x_scale = static_scale(weight)
    else:
        x_scale = peak_scale(x, E4M3_MAX * E2M1_MAX, is_per_token(weight))
    x_codes, x_groups = backend.quantize_nvfp4(x, x_scale, (round_up(len(x), ALIGNMENT), inputs))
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
