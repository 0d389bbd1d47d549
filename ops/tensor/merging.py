"""The one way to put a patch into a packed weight, for every host and for the converter."""

from __future__ import annotations

import zlib

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ..packed import PackedWeight
from ..quantize import requantize
from .layout import is_packed, unwrap, wrap

_SEED_BYTES = 4096


def _rounding_seed(qdata: torch.Tensor) -> int:
    """From the weight's own codes, since each host has other names for a layer. All then round it alike."""
    codes = qdata.reshape(-1).view(torch.uint8)
    sample = codes[:: max(1, len(codes) // _SEED_BYTES)].cpu().contiguous()
    return zlib.crc32(sample.numpy().data) + 1


def _unsmoothed(values: torch.Tensor, pre_quant_scale: torch.Tensor | None) -> torch.Tensor:
    if pre_quant_scale is None:
        return values
    smoothing = pre_quant_scale.to(values.device, torch.float32)
    return torch.where(smoothing == 0, 0, values / smoothing)  # No input reaches a column with a zero here.


def merged(values: torch.Tensor, weight: PackedWeight, pre_quant_scale: torch.Tensor | None = None) -> PackedWeight:
    """`values`, which are the layer's own with its smoothing and its patches in them, on the grid of `weight`.

    Rounding is stochastic: the old values sit on that grid, so rounding to nearest would erase a small LoRA.
    """
    return requantize(_unsmoothed(values, pre_quant_scale), weight, seed=_rounding_seed(weight.qdata))


def merged_tensor(
    values: torch.Tensor, weight: QuantizedTensor, pre_quant_scale: torch.Tensor | None = None
) -> QuantizedTensor:
    """`merged` for a weight in any layout. Kitchen's own are rounded by kitchen."""
    if is_packed(weight):
        return wrap(merged(values, unwrap(weight), pre_quant_scale), weight.dtype)
    values, seed = _unsmoothed(values, pre_quant_scale), _rounding_seed(weight._qdata)
    return weight.requantize_from_float(values, scale="recalculate", stochastic_rounding=seed).to(weight.dtype)
