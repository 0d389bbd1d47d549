"""Blackwell's MXFP8 GEMM. Plain FP8 goes through it too, with block scales of 1: an RTX 50 runs that faster."""

import torch

from ..formats import MXFP8
from ..packed import PackedWeight
from ..swizzle import swizzled_shape
from .backend import Backend, Quantizing, Scaling
from .operands import (
    E4M3,
    cropped,
    dense,
    fp8_activations,
    fp8_codes,
    in_slices,
    output_scales,
    padded_bias,
    wide_dtype,
)

_GROUP = MXFP8.group
_ONE = 127  # In e8m0.


def _unit_scales(codes: torch.Tensor) -> torch.Tensor:
    return codes.new_full(swizzled_shape(len(codes), codes.shape[1] // _GROUP), _ONE, dtype=torch.uint8)


@in_slices
def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    codes = fp8_codes(weight, _GROUP)
    outputs, inputs = codes.shape
    groups = _unit_scales(codes) if weight.block_scale is None else dense(weight.block_scale)
    bias = padded_bias(bias, outputs)

    def product(
        a: torch.Tensor, a_groups: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        a_groups = _unit_scales(a) if a_groups is None else a_groups
        scales = a_groups.view(torch.float8_e8m0fnu), groups.view(torch.float8_e8m0fnu)
        return torch._scaled_mm(a.view(E4M3), codes.t(), *scales, bias=bias, out_dtype=dtype)

    if weight.scheme.activations != "auto":
        x_codes, x_scale = fp8_activations(x, weight, (len(x), inputs), backend)
        x_groups = None
    elif weight.scale.numel() == 1 and x.dtype != torch.float32:
        # This GEMM takes no outer scale. Folded into the input, the weight's costs no pass over the output.
        gain = weight.scale if weight.scheme.traits.stores_float_scale else None
        x_codes, _, x_groups = backend.quantize(x, Quantizing(MXFP8, (len(x), inputs), Scaling.GAIN, gain))
        return cropped(product(x_codes, x_groups, bias, x.dtype), x, weight)
    else:
        x_scale = weight.scale.new_ones((1, 1))
        x_codes, _, x_groups = backend.quantize(x, Quantizing(MXFP8, (len(x), inputs), Scaling.GAIN))
    y = product(x_codes, x_groups, None, wide_dtype(x.dtype))
    return cropped(backend.rescale(y, x_scale, output_scales(weight, outputs), bias, x.dtype), x, weight)
