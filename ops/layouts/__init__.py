"""Our comfy-kitchen layouts, and the way between a `PackedWeight` and a `QuantizedTensor`."""

import torch
from comfy_kitchen.tensor import QuantizedTensor, register_layout_class

from ..custom_ops import NAMESPACE
from ..linear import register_handlers
from ..packed import PackedWeight
from .base import PackedLayout, PackedParams
from .fp8 import FP8Layout
from .mxfp8 import MXFP8Layout
from .nvfp4 import NVFP4Layout

for _name, _layout in (("fp8", FP8Layout), ("mxfp8", MXFP8Layout), ("nvfp4", NVFP4Layout)):
    register_layout_class(f"{NAMESPACE}.{_name}", _layout)
register_handlers(PackedLayout)


def wrap(weight: PackedWeight, dtype: torch.dtype, tensor_class: type = QuantizedTensor) -> QuantizedTensor:
    return tensor_class(weight.qdata, f"{NAMESPACE}.{weight.scheme.layout}", PackedParams.of(weight, dtype))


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
