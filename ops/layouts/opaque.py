"""Products and values of weights in comfy-kitchen's own layouts, as ops that torch.compile does not look into.

Its W4A4 and W4A8 code keeps rotation matrices in a cache, which a trace can neither read nor safely fill.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from ..custom_ops import NAMESPACE
from .form import assembled, form_of, parts_of, shape_of

Parts = list[torch.Tensor]


def _linear(x: torch.Tensor, bias: torch.Tensor | None, form: str, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode():  # Otherwise the layout sees `t` and `addmm`, which some have no kernel for.
        y = F.linear(x, assembled(form, parts, dtype), bias).to(x.dtype).contiguous()
    return y if torch.is_inference_mode_enabled() else y.clone()


def _linear_shape(x: torch.Tensor, bias: torch.Tensor | None, form: str, *_: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], shape_of(form)[0]))


def _values(form: str, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return assembled(form, parts, dtype).dequantize().to(dtype).contiguous()


def _values_shape(form: str, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty(shape_of(form), dtype=dtype)


_WEIGHT = "str form, Tensor[] parts, ScalarType dtype"
_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define(f"kitchen_linear(Tensor x, Tensor? bias, {_WEIGHT}) -> Tensor")
_library.define(f"kitchen_values({_WEIGHT}) -> Tensor")
_library.impl("kitchen_linear", _linear, "CompositeExplicitAutograd")
_library.impl("kitchen_values", _values, "CompositeExplicitAutograd")
torch.library.register_fake(f"{NAMESPACE}::kitchen_linear", _linear_shape, lib=_library)
torch.library.register_fake(f"{NAMESPACE}::kitchen_values", _values_shape, lib=_library)
_linear_op = getattr(torch.ops, NAMESPACE).kitchen_linear.default
_values_op = getattr(torch.ops, NAMESPACE).kitchen_values.default


def traceable_linear(x: torch.Tensor, weight: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` for a layout's handler, where `x` is a tensor subclass if it is being traced. It has no gradient."""
    if type(x) is torch.Tensor:
        return F.linear(x, weight, bias)
    return _linear_op(x, bias, form_of(weight), parts_of(weight), weight.dtype)


def traceable_values(weight: QuantizedTensor) -> torch.Tensor:
    return _values_op(form_of(weight), parts_of(weight), weight.dtype)
