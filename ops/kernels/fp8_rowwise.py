"""Per-token by per-channel FP8 through torch's row-wise GEMM, which saves the passes for the peak and the scales."""

import torch

from ..packed import PackedWeight
from .backend import Backend
from .operands import (
    cropped,
    dense,
    fp8_activations,
    fp8_codes,
    in_slices,
    output_scales,
    padded_bias,
)


@in_slices
def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    codes = fp8_codes(weight)
    outputs, inputs = codes.shape
    x_codes, x_scale = fp8_activations(x, weight, (len(x), inputs), backend, has_epilogue=True)
    # Some versions check the stride of an axis of length 1 too, and `view` sets it.
    scales = dense(x_scale.expand(len(x), 1)).view(-1).view(-1, 1), output_scales(weight, outputs).view(-1).view(1, -1)
    if bias is None and x.dtype != torch.bfloat16:  # Some versions take the output's type from the bias.
        bias = x.new_zeros(outputs)
    bias = padded_bias(bias, outputs)
    y = torch._scaled_mm(x_codes, codes.t(), *scales, bias=bias, out_dtype=x.dtype, use_fast_accum=True)
    return cropped(y, x, weight)
