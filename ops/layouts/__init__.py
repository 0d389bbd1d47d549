"""Our comfy-kitchen layouts, and the way between a `PackedWeight` and a `QuantizedTensor`."""

import torch
from comfy_kitchen.tensor import QuantizedTensor, register_layout_class

from ..custom_ops import NAMESPACE
from ..formats import FORMATS
from ..linear import register_handlers
from ..packed import PackedWeight
from .base import PackedLayout, PackedParams

for _format in FORMATS.values():
    _layout = type(f"{_format.name.upper()}Layout", (PackedLayout,), {"FORMAT": _format})
    register_layout_class(f"{NAMESPACE}.{_format.name}", _layout)
register_handlers(PackedLayout)


def wrap(weight: PackedWeight, dtype: torch.dtype) -> QuantizedTensor:
    return QuantizedTensor(weight.qdata, f"{NAMESPACE}.{weight.scheme.layout}", PackedParams.of(weight, dtype))


def unwrap(tensor: QuantizedTensor) -> PackedWeight:
    return tensor._params.packed(tensor._qdata)


def is_packed(tensor: object) -> bool:
    """Whether this is a `QuantizedTensor` in one of our layouts."""
    return isinstance(getattr(tensor, "_params", None), PackedParams)


def as_parameter(tensor: QuantizedTensor) -> QuantizedTensor:
    """Marks the tensor itself as a parameter.

    `nn.Parameter(tensor)` detaches it, which copies every scale, and raises if it was made on the other side of
    `inference_mode`.
    """
    tensor._is_param = True
    return tensor
