"""Rotated INT8 through comfy-kitchen. The weight is re-quantized for each call, so no second copy stays in memory."""

import comfy_kitchen
import torch

from ..packed import PackedWeight
from ..swizzle import round_up
from .operands import ALIGNMENT, Backend, cropped, in_slices, padded, padded_bias, wide_dtype

ROTATION = 256  # The only group size that kitchen has fused kernels for.


@in_slices
def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    outputs, inputs = round_up(weight.scheme.shape[0], ALIGNMENT), round_up(weight.scheme.shape[1], ROTATION)
    dtype = wide_dtype(x.dtype)  # The rotation can grow a value sixteenfold.
    values = padded(backend.dequantize(weight, dtype), (outputs, inputs))
    codes, scale = torch.ops.comfy_kitchen.quantize_int8_convrot_weight(values, ROTATION)
    del values
    y = comfy_kitchen.int8_linear(
        *(padded(x.to(dtype), (len(x), inputs)), codes, scale, padded_bias(bias, outputs)),
        out_dtype=x.dtype,
        convrot=True,
        convrot_groupsize=ROTATION,
    )
    return cropped(y, x, weight)
