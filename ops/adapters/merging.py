"""The one way to put a patch into a packed weight, for every host and for the converter."""

from __future__ import annotations

import zlib

import torch

from ..packed import PackedWeight
from ..quantizers import requantize

_SEED_BYTES = 4096


def _rounding_seed(weight: PackedWeight) -> int:
    """From the weight's own codes, since each host has other names for a layer. All then round it alike."""
    codes = weight.qdata.reshape(-1)
    sample = codes[:: max(1, len(codes) // _SEED_BYTES)].cpu().contiguous()
    return zlib.crc32(sample.numpy().data) + 1


def merged(values: torch.Tensor, weight: PackedWeight, pre_quant_scale: torch.Tensor | None = None) -> PackedWeight:
    """`values`, which are the layer's own with its smoothing and its patches in them, on the grid of `weight`.

    Rounding is stochastic: the old values sit on that grid, so rounding to nearest would erase a small LoRA.
    """
    if pre_quant_scale is not None:
        smoothing = pre_quant_scale.to(values.device, torch.float32)
        values = torch.where(smoothing == 0, 0, values / smoothing)  # No input reaches a column with a zero here.
    return requantize(values, weight, seed=_rounding_seed(weight))
