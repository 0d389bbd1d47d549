"""The CPU route: decodes a few rows at a time and multiplies them while they are in cache."""

import torch

from ..decode import decode, decode_rows
from ..packed import PackedWeight

_ELEMENTS_AT_ONCE = 1 << 20


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    return decode(weight, dtype)


def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
    outputs, inputs = weight.scheme.shape
    dtype = torch.promote_types(x.dtype, torch.float32)
    wide = x.to(dtype)
    result = x.new_empty((len(x), outputs))
    for rows in torch.arange(outputs, device=x.device).split(max(1, _ELEMENTS_AT_ONCE // inputs)):
        product = wide @ decode_rows(weight, rows, dtype).t()
        result[:, rows] = (product if bias is None else product + bias[rows]).to(x.dtype)
    return result
