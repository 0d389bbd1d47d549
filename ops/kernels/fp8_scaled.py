"""Per-tensor and per-channel FP8 through cuBLAS's tensor-wise GEMM, which every build of torch has."""

import torch

from ..packed import PackedWeight
from .backend import Backend
from .operands import (
    cropped,
    dense,
    fp8_activations,
    fp8_codes,
    output_scales,
    padded_bias,
    wide_dtype,
)


def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    codes = fp8_codes(weight)
    outputs, inputs = codes.shape
    x_codes, x_scale = fp8_activations(x, weight, (len(x), inputs), backend)
    bias = padded_bias(bias, outputs)
    # CUDA takes no bias with a float32 output.
    if x_scale.numel() == weight.scale.numel() == 1 and (bias is None or x.dtype != torch.float32):
        y = torch._scaled_mm(x_codes, codes.t(), x_scale, dense(weight.scale), bias=bias, out_dtype=x.dtype)
    else:
        one = x_scale.new_ones((1, 1))
        y = torch._scaled_mm(x_codes, codes.t(), one, one, out_dtype=wide_dtype(x.dtype))
        y = backend.rescale(y, x_scale, output_scales(weight, outputs), bias, x.dtype)
    return cropped(y, x, weight)
