"""A quantized weight's values, for code that may be compiled. `opaque.py` says why kitchen's must stay out of sight."""

from __future__ import annotations

from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, get_layout_class, register_layout_op

from ..custom_ops import NAMESPACE
from . import is_packed, opaque


def _decode(description: str, parts: list[torch.Tensor]) -> torch.Tensor:
    layout, tensor_names, settings = opaque._parsed(description)
    params = get_layout_class(layout).Params(**dict(zip(tensor_names, parts[1:], strict=True)), **settings)
    return QuantizedTensor(parts[0], layout, params).dequantize().to(settings["orig_dtype"]).contiguous()


def _decoded_shape(description: str, parts: list[torch.Tensor]) -> torch.Tensor:
    settings = opaque._parsed(description)[2]
    return parts[0].new_empty(settings["orig_shape"], dtype=settings["orig_dtype"])


_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define("kitchen_decode(str description, Tensor[] parts) -> Tensor")
_library.impl("kitchen_decode", _decode, "CompositeExplicitAutograd")
torch.library.register_fake(f"{NAMESPACE}::kitchen_decode", _decoded_shape, lib=_library)
_decode_op = getattr(torch.ops, NAMESPACE).kitchen_decode.default
# This one takes a `QuantizedTensor`, and the handler below is its only implementation.
_library.define("weight_values(Tensor weight) -> Tensor")
_values_op = getattr(torch.ops, NAMESPACE).weight_values.default


@register_layout_op(_values_op, QuantizedLayout)
def _unwrapped_values(weight: QuantizedTensor, *_: Any) -> torch.Tensor:
    return weight.dequantize() if is_packed(weight) else _decode_op(*opaque._described(weight))


def dequantized(weight: torch.Tensor) -> torch.Tensor:
    """A float weight comes back as it is."""
    if not isinstance(weight, QuantizedTensor):
        return weight
    return _values_op(weight) if torch.compiler.is_compiling() else weight.dequantize()
