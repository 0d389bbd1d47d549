"""comfy-kitchen's CUDA kernels, each a single launch, and plain torch for what it has no kernel for."""

from dataclasses import replace
from functools import partial

import comfy_kitchen
import torch

from ..formats import FP8, FP8_DTYPES, MXFP8, NVFP4
from ..packed import PackedWeight
from . import stepwise, torch_backend
from .backend import Quantizing
from .operands import ALIGNMENT, E4M3, MOST_ELEMENTS, dense, padded

_HALVES = (torch.bfloat16, torch.float16)


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    scheme = weight.scheme
    # Its kernels know one scale a tensor, move 16 bytes at a time, and count in 32 bits.
    fits = weight.scale.numel() == 1 and weight.qdata.numel() % ALIGNMENT == 0 and dtype in _HALVES
    if not fits or weight.padded_shape != scheme.shape or scheme.shape[0] * scheme.shape[1] > MOST_ELEMENTS:
        return torch_backend.dequantize(weight, dtype)
    codes, scale = dense(weight.qdata), weight.scale.reshape(())
    if scheme.traits is FP8:
        return comfy_kitchen.dequantize_per_tensor_fp8(codes.view(FP8_DTYPES[scheme.codes]), scale, dtype)
    if scheme.traits is NVFP4 and weight.block_scale is not None:
        return comfy_kitchen.dequantize_nvfp4(codes, scale, dense(weight.block_scale).view(E4M3), dtype)
    return torch_backend.dequantize(weight, dtype)


def _encode(x: torch.Tensor, wanted: Quantizing) -> tuple[torch.Tensor, torch.Tensor | None]:
    scale, (rows, columns) = wanted.given, wanted.shape
    if wanted.format.is_grouped and x.dtype not in _HALVES:  # Kitchen would take its plain torch for these, in silence.
        x = x.bfloat16()
    if wanted.format is FP8 and scale is not None and scale.numel() == 1 and rows * columns <= MOST_ELEMENTS:
        codes = comfy_kitchen.quantize_per_tensor_fp8(padded(x, (len(x), columns)), scale.reshape(()), E4M3)
        return padded(codes.view(torch.uint8), wanted.shape), None
    if wanted.format is MXFP8 and scale is None:
        codes, groups = comfy_kitchen.quantize_mxfp8(padded(x, (len(x), columns)), pad_32x=len(x) % MXFP8.group != 0)
        return codes.view(torch.uint8)[:rows], groups.view(torch.uint8)
    return torch_backend.encode(x, wanted)


BACKEND = replace(
    torch_backend.BACKEND, name="kitchen", dequantize=dequantize, quantize=partial(stepwise.quantize, _encode)
)
