"""Products and values of weights in comfy-kitchen's own layouts, as ops that torch.compile does not look into.

Its W4A4 and W4A8 code keeps rotation matrices in a cache, which a trace can neither read nor safely fill.
"""

from __future__ import annotations

from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, register_layout_op

from ..dispatch import kitchen_linear
from .custom_ops import EXTRAS, define_op, from_extras
from .layout import is_packed
from .parts import assembled, form_of, parts_of, shape_of

Parts = list[torch.Tensor]


def _linear(
    x: torch.Tensor, bias: torch.Tensor | None, form: str, parts: Parts, dtype: torch.dtype, *extras: Any
) -> torch.Tensor:
    return kitchen_linear(x, assembled(form, parts, dtype), bias, *from_extras(*extras)).to(x.dtype).contiguous()


def _linear_shape(x: torch.Tensor, bias: torch.Tensor | None, form: str, *_: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], shape_of(form)[0]))


def _values(form: str, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return assembled(form, parts, dtype).dequantize().to(dtype).contiguous()


def _values_shape(form: str, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty(shape_of(form), dtype=dtype)


_WEIGHT = "str form, Tensor[] parts, ScalarType dtype"
_linear_op = define_op(f"kitchen_linear(Tensor x, Tensor? bias, {_WEIGHT}, {EXTRAS}) -> Tensor", _linear, _linear_shape)
_values_op = define_op(f"kitchen_values({_WEIGHT}) -> Tensor", _values, _values_shape)
_weight_values_op = define_op("weight_values(Tensor weight) -> Tensor")


def traceable_linear(x: torch.Tensor, weight: QuantizedTensor, bias: torch.Tensor | None, *extras: Any) -> torch.Tensor:
    """`F.linear` for a layout's handler, where `x` is a tensor subclass if it is being traced. It has no gradient."""
    if type(x) is torch.Tensor:
        return kitchen_linear(x, weight, bias, *from_extras(*extras))
    return _linear_op(x, bias, form_of(weight), parts_of(weight), weight.dtype, *extras)


def traceable_values(weight: QuantizedTensor) -> torch.Tensor:
    return _values_op(form_of(weight), parts_of(weight), weight.dtype)


@register_layout_op(_weight_values_op, QuantizedLayout)
def _unwrapped_values(weight: QuantizedTensor, *_: Any) -> torch.Tensor:
    """The op's only implementation, since compiled code cannot look into a weight that the host has just moved."""
    return weight.dequantize() if is_packed(weight) else traceable_values(weight)


def dequantized(weight: torch.Tensor) -> torch.Tensor:
    """A float weight comes back as it is."""
    if not isinstance(weight, QuantizedTensor):
        return weight
    return _weight_values_op(weight) if torch.compiler.is_compiling() else weight.dequantize()
