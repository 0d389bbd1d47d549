"""Keeps a weight at the very top of its dtype's range from being rounded up to infinity."""

from dataclasses import replace

import torch

from ..decode import decode
from ..packed import PackedWeight


def without_overflow(packed: PackedWeight, peak: torch.Tensor, dtype: torch.dtype) -> PackedWeight:
    """Lowers each code whose value neither `dtype` nor bfloat16 could hold."""
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.bfloat16).max)
    if peak < largest / 4:
        return packed
    codes = packed.scheme.code_type
    rows, columns = packed.scheme.shape
    packed = replace(packed, qdata=packed.qdata.clone())
    for _ in range(1 << codes.bits - 1):
        too_large = decode(packed, torch.float32).abs() > largest
        if not too_large.any():
            break
        lower = torch.zeros(packed.padded_shape, dtype=torch.uint8, device=too_large.device)
        lower[:rows, :columns] = too_large
        for place in range(codes.per_byte):
            packed.qdata -= lower[:, place :: codes.per_byte] << codes.bits * (codes.per_byte - 1 - place)
    return packed
