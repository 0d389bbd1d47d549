"""The `torch.library` ops, for torch.compile and the aten handlers. A compiler treats them as opaque.

Kitchen's layouts need them too: its W4A4 and W4A8 code keeps rotation matrices in a cache, which a trace can neither
read nor safely fill.
"""

from collections.abc import Callable
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, register_layout_op

from ..dispatch import MaybeTensor, kitchen_linear, packed_linear
from ..lora.side_branch import SideBranch
from ..packed import PackedWeight
from ..scheme import Scheme
from ..select import selector
from . import NAMESPACE
from .kitchen import assemble, form_of, parts_of, shape_of

Parts = list[torch.Tensor]

_WEIGHT = "str scheme, Tensor qdata, Tensor scale, Tensor? block_scale"
_PARTS = "str form, Tensor[] parts, ScalarType dtype"
# What `ops.linear.linear` takes by keyword, with the branch as its four tensors.
EXTRAS = "Tensor? smoothing=None, str? input_act=None, Tensor? layer_key=None, " + ", ".join(
    f"Tensor? {name}=None" for name in SideBranch._fields
)

# Not `torch.library.custom_op`: its Python autograd layer costs more per call than all the rest of our dispatch.
# Gradients still flow, since autograd records the aten op before a layout's handler sees it.
_library = torch.library.Library(NAMESPACE, "DEF")
# A kernel keeps what its first call prepared, which must not land in the memory pool of a compiler's CUDA graph.
_NO_CUDA_GRAPH = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def define_op(schema: str, run: Callable[..., Any] | None = None, shape: Callable[..., Any] | None = None) -> Any:
    """`shape` is `run` for fake tensors. An op with neither takes a `QuantizedTensor`, and needs a layout's handler."""
    name = _library.define(schema, tags=_NO_CUDA_GRAPH if "linear(" in schema else ())
    if run is not None:
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", shape, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def from_extras(
    smoothing: MaybeTensor = None, input_act: str | None = None, layer_key: MaybeTensor = None, *branch: Any
) -> tuple[MaybeTensor, SideBranch | None, str | None, MaybeTensor]:
    """An op's `EXTRAS`, in the order that `dispatch` takes them."""
    return smoothing, SideBranch(*branch) if branch else None, input_act, layer_key


def _linear(
    x: torch.Tensor,
    bias: MaybeTensor,
    scheme: str,
    qdata: torch.Tensor,
    scale: torch.Tensor,
    block_scale: MaybeTensor,
    input_scale: MaybeTensor,
    *extras: Any,
) -> torch.Tensor:
    weight = PackedWeight(Scheme.from_text(scheme), qdata, scale, block_scale, input_scale)
    return packed_linear(x, weight, bias, *from_extras(*extras))


def _linear_shape(x: torch.Tensor, bias: torch.Tensor | None, scheme: str, *_: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], Scheme.from_text(scheme).shape[0]))


def _dequantize(
    dtype: torch.dtype, scheme: str, qdata: torch.Tensor, scale: torch.Tensor, block_scale: torch.Tensor | None
) -> torch.Tensor:
    return selector.dequantize(PackedWeight(Scheme.from_text(scheme), qdata, scale, block_scale), dtype)


def _dequantize_shape(dtype: torch.dtype, scheme: str, qdata: torch.Tensor, *_: object) -> torch.Tensor:
    return qdata.new_empty(Scheme.from_text(scheme).shape, dtype=dtype)


linear_op = define_op(
    f"linear(Tensor x, Tensor? bias, {_WEIGHT}, Tensor? input_scale, {EXTRAS}) -> Tensor", _linear, _linear_shape
)
dequantize_op = define_op(f"dequantize(ScalarType dtype, {_WEIGHT}) -> Tensor", _dequantize, _dequantize_shape)
layer_op = define_op(f"layer(Tensor x, Tensor weight, Tensor? bias, {EXTRAS}) -> Tensor")


def _kitchen_linear(
    x: torch.Tensor, bias: torch.Tensor | None, form: str, parts: Parts, dtype: torch.dtype, *extras: Any
) -> torch.Tensor:
    return kitchen_linear(x, assemble(form, parts, dtype), bias, *from_extras(*extras)).to(x.dtype).contiguous()


def _kitchen_linear_shape(x: torch.Tensor, bias: torch.Tensor | None, form: str, *_: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], shape_of(form)[0]))


def _values(form: str, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return assemble(form, parts, dtype).dequantize().to(dtype).contiguous()


def _values_shape(form: str, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty(shape_of(form), dtype=dtype)


_kitchen_linear_op = define_op(
    f"kitchen_linear(Tensor x, Tensor? bias, {_PARTS}, {EXTRAS}) -> Tensor", _kitchen_linear, _kitchen_linear_shape
)
_values_op = define_op(f"kitchen_values({_PARTS}) -> Tensor", _values, _values_shape)
_weight_values_op = define_op("weight_values(Tensor weight) -> Tensor")


def traceable_linear(x: torch.Tensor, weight: QuantizedTensor, bias: torch.Tensor | None, *extras: Any) -> torch.Tensor:
    """`F.linear` for a layout's handler, where `x` is a tensor subclass if it is being traced. It has no gradient."""
    if type(x) is torch.Tensor:
        return kitchen_linear(x, weight, bias, *from_extras(*extras))
    return _kitchen_linear_op(x, bias, form_of(weight), parts_of(weight), weight.dtype, *extras)


def traceable_values(weight: QuantizedTensor) -> torch.Tensor:
    return _values_op(form_of(weight), parts_of(weight), weight.dtype)


@register_layout_op(_weight_values_op, QuantizedLayout)
def _unwrap_for_values(weight: QuantizedTensor, *_: Any) -> torch.Tensor:
    """The op's only implementation, since compiled code cannot look into a weight that the host has just moved."""
    return traceable_values(weight)


def dequantize(weight: torch.Tensor) -> torch.Tensor:
    """The values of a weight in any layout, in compiled code too. A float weight comes back as it is."""
    if not isinstance(weight, QuantizedTensor):
        return weight
    return _weight_values_op(weight) if torch.compiler.is_compiling() else weight.dequantize()
