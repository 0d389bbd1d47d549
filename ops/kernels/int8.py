"""Rotated INT8 through comfy-kitchen. The weight is re-quantized for each call, so no second copy stays in memory."""

import comfy_kitchen
import torch

from ..adapters.branch_call import BranchCall
from ..adapters.folding import folded_weight
from ..packed import PackedWeight
from ..swizzle import round_up
from .backend import Backend, Kernel
from .operands import (
    ALIGNMENT,
    cropped,
    in_slices,
    padded,
    padded_bias,
    wide_dtype,
)

ROTATION = 256  # The only group size that kitchen has fused kernels for.
_WIDEST_FUSED = 16384


def _rotated(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    shape = round_up(len(values), ALIGNMENT), round_up(values.shape[1], ROTATION)
    return torch.ops.comfy_kitchen.quantize_int8_convrot_weight(padded(values, shape), ROTATION)


def _multiplier(codes: torch.Tensor, scale: torch.Tensor) -> Kernel:
    outputs, inputs = codes.shape

    @in_slices
    def multiply(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, _: Backend) -> torch.Tensor:
        # The fused kernel rotates in float32. Without it, the rotation can grow a float16 sixteenfold.
        source = x if inputs <= _WIDEST_FUSED else x.to(wide_dtype(x.dtype))
        y = comfy_kitchen.int8_linear(
            *(padded(source, (len(x), inputs)), codes, scale, padded_bias(bias, outputs)),
            out_dtype=x.dtype,
            convrot=True,
            convrot_groupsize=ROTATION,
        )
        return cropped(y, x, weight)

    return multiply


def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    codes, scale = _rotated(backend.dequantize(weight, torch.bfloat16))
    return _multiplier(codes, scale)(x, weight, bias, backend)


def folded_linear(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend, branch: BranchCall
) -> torch.Tensor:
    """With the LoRA in the weight before that is rounded, where it adds no noise of its own."""
    folded = folded_weight(weight, backend.dequantize, branch, rescaled=True)
    if folded is None:
        return linear(x, weight, bias, backend)
    (codes, scale), gain = _rotated(folded.values), folded.gain
    del folded
    return _multiplier(codes, scale.div_(gain))(x, weight, bias, backend)
