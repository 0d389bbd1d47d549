"""The values of a weight in any layout, for code that may be compiled."""

from __future__ import annotations

from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, register_layout_op

from ..custom_ops import NAMESPACE
from . import is_packed
from .opaque import traceable_values

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define("weight_values(Tensor weight) -> Tensor")
_values_op = getattr(torch.ops, NAMESPACE).weight_values.default


@register_layout_op(_values_op, QuantizedLayout)
def _unwrapped_values(weight: QuantizedTensor, *_: Any) -> torch.Tensor:
    """The op's only implementation, since compiled code cannot look into a weight that the host has just moved."""
    return weight.dequantize() if is_packed(weight) else traceable_values(weight)


def dequantized(weight: torch.Tensor) -> torch.Tensor:
    """A float weight comes back as it is."""
    if not isinstance(weight, QuantizedTensor):
        return weight
    return _values_op(weight) if torch.compiler.is_compiling() else weight.dequantize()
