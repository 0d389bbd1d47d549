"""The `torch.library` ops, for torch.compile and the aten handlers. A compiler treats them as opaque."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch

from ..dispatch import MaybeTensor, packed_linear
from ..lora.side_branch import SideBranch
from ..packed import PackedWeight
from ..scheme import Scheme
from ..select import selector

# A pip copy and a custom_nodes copy of the pack can share a process; each registers under a name of its own.
NAMESPACE = next(
    name for name in (f"quantloader{copy or ''}" for copy in count()) if not hasattr(getattr(torch.ops, name), "linear")
)

_WEIGHT = "str scheme, Tensor qdata, Tensor scale, Tensor? block_scale"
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
