"""The aten handlers that bring every spelling of `F.linear` to our custom op.

Under inference_mode a layout sees `aten.linear`. Under no_grad and torch.compile it sees what that decomposes into:
`t`, then `mm` or `addmm`, or `expand`, `view` and `bmm` when the input's batch axes cannot be folded. Kitchen
dequantizes in silence for any op that has no handler.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, register_layout_op
from comfy_kitchen.tensor.base import dequantize_args
from torch.utils._pytree import tree_leaves, tree_map_only

from ..decode import decode_rows
from .custom_ops import linear_op
from .kitchen import with_dtype
from .writes import CANNOT_EDIT, mode_for_views_of, read_only

aten = torch.ops.aten

# A handler gets an op's own arguments, and returns NotImplemented to have the weight dequantized instead.
Handler = Callable[..., Any]

PRODUCTS = (aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default, aten.addmm.default)


def _multiply(x: torch.Tensor, weight: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
    packed = weight._params.packed(weight._qdata)
    return linear_op(x, bias, packed.scheme.text, packed.qdata, packed.scale, packed.block_scale, packed.input_scale)


def _is_matrix(weight: Any, swapped: bool) -> bool:
    return isinstance(weight, QuantizedTensor) and weight._params.swapped == swapped and weight.dim() == 2


def _is_row(bias: torch.Tensor, weight: QuantizedTensor) -> bool:
    return bias.shape == weight._params.scheme.shape[:1]


def _view(weight: QuantizedTensor, shape: Sequence[int], swapped: bool) -> QuantizedTensor:
    old = weight._params
    params = type(old)(old.scale, old.orig_dtype, tuple(shape), old.scheme, old.block_scale, old.input_scale, swapped)
    if torch.is_inference_mode_enabled() and not weight.is_inference():
        with torch.inference_mode(False):  # A view shares its base's version counter; inference tensors have none.
            return QuantizedTensor(weight._qdata, weight._layout_cls, params)
    return QuantizedTensor(weight._qdata, weight._layout_cls, params)


def _linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> Any:
    if not _is_matrix(weight, swapped=False):
        return NotImplemented
    if bias is None or _is_row(bias, weight):
        return _multiply(x, weight, bias)
    return _multiply(x, weight, None).add_(bias)


def _matmul(x: torch.Tensor, weight: Any) -> Any:
    return _multiply(x, weight, None) if _is_matrix(weight, swapped=True) else NotImplemented


def _bmm(x: torch.Tensor, weight: Any) -> Any:
    if isinstance(weight, QuantizedTensor) and weight._params.swapped and weight.shape[:-2] == x.shape[:-2]:
        return _multiply(x, weight, None)
    return NotImplemented


def _addmm(bias: torch.Tensor, x: torch.Tensor, weight: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    if not _is_matrix(weight, swapped=True) or beta != 1 or alpha != 1:
        return NotImplemented
    return _multiply(x, weight, bias) if _is_row(bias, weight) else _multiply(x, weight, None).add_(bias)


def _t(weight: QuantizedTensor) -> Any:
    shape = weight._params.orig_shape
    return _view(weight, shape[::-1], not weight._params.swapped) if len(shape) == 2 else NotImplemented


def _transpose(weight: QuantizedTensor, first: int = 0, second: int = 1) -> Any:
    return _t(weight) if (first - second) % 2 else NotImplemented


def _permute(weight: QuantizedTensor, order: Sequence[int]) -> Any:
    return _t(weight) if order[0] % 2 else NotImplemented


def _expand(weight: QuantizedTensor, size: Sequence[int], *, implicit: bool = False) -> Any:
    if weight.dim() != 2 or tuple(size[-2:]) != tuple(weight.shape) or any(length < 0 for length in size):
        return NotImplemented
    return _view(weight, size, weight._params.swapped)


def _reshape(weight: QuantizedTensor, size: Sequence[int]) -> Any:
    if tuple(size[-2:]) != tuple(weight.shape[-2:]) or math.prod(size[:-2]) != math.prod(weight.shape[:-2]):
        return NotImplemented
    return _view(weight, size, weight._params.swapped)


def _embedding(weight: QuantizedTensor, indices: torch.Tensor, *_: Any, **__: Any) -> Any:
    if not _is_matrix(weight, swapped=False) or torch.compiler.is_compiling():
        return NotImplemented
    rows = decode_rows(weight._params.packed(weight._qdata), indices.reshape(-1), weight.dtype)
    return rows.view(*indices.shape, weight.shape[1])


def _to_device(
    weight: QuantizedTensor,
    device: torch.device,
    dtype: torch.dtype,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: torch.memory_format | None = None,
) -> QuantizedTensor:
    if not copy and device == weight.device and dtype == weight.dtype:
        return weight
    params = replace((weight._params.clone() if copy else weight._params).to_device(device), orig_dtype=dtype)
    return weight._copy_with(qdata=weight._qdata.to(device, non_blocking=non_blocking, copy=copy), params=params)


def _to_other(source: torch.Tensor, other: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(source, QuantizedTensor):
        return _to_device(source, other.device, other.dtype, *args, **kwargs)
    return source.to(other.device, other.dtype, *args, **kwargs)


def _refuse_update(target: torch.Tensor | list[torch.Tensor], *_: Any, **__: Any) -> Any:
    if any(isinstance(each, QuantizedTensor) for each in tree_leaves(target)):
        raise RuntimeError(CANNOT_EDIT)
    return NotImplemented


def _as_floats(*_: Any, **__: Any) -> Any:
    return NotImplemented


def float_product(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """In the other operand's dtype, as on a kernel. The gradient of a layer's input comes this way."""
    dtype = next(arg.dtype for arg in reversed(args) if torch.is_tensor(arg) and not isinstance(arg, QuantizedTensor))
    operands = [with_dtype(arg, dtype).dequantize() if isinstance(arg, QuantizedTensor) else arg for arg in args]
    return op(*operands, **kwargs)


def _dispatch(op: Any, handler: Handler, _: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # The handlers expect one quantized operand. Kitchen finds them by the first, which is therefore ours.
    quantized = [arg for arg in args if isinstance(arg, QuantizedTensor)]
    if len(quantized) == 1 or handler is _refuse_update:
        result = handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
    if op in PRODUCTS and len(quantized) == 1:
        return float_product(op, args, kwargs)
    if op.is_view and isinstance(args[0], QuantizedTensor):
        with mode_for_views_of(args[0]):
            return tree_map_only(torch.Tensor, read_only, op(*dequantize_args(args), **kwargs))
    return op(*dequantize_args(args), **dequantize_args(kwargs))


def _in_place_ops() -> Iterator[Any]:
    """Every op whose schema says that it writes to its first operand, but those that only do its bookkeeping."""
    for schema in torch._C._jit_get_all_schemas():
        namespace, _, name = schema.name.partition("::")
        if namespace != "aten" or not schema.is_mutable or name in ("record_stream", "requires_grad_", "detach_"):
            continue
        target = schema.arguments[0]
        if target.alias_info is not None and target.alias_info.is_write and "Tensor" in str(target.type):
            yield getattr(getattr(aten, name), schema.overload_name or "default")


def _view_ops() -> Iterator[Any]:
    """Every op whose schema says that its result shares its first operand's memory, but those that move it."""
    for schema in torch._C._jit_get_all_schemas():
        namespace, _, name = schema.name.partition("::")
        if namespace != "aten" or schema.is_mutable or not schema.arguments or name in ("to", "pin_memory"):
            continue
        source = schema.arguments[0]
        if source.alias_info is not None and str(source.type) == "Tensor":
            yield getattr(getattr(aten, name), schema.overload_name or "default")


# Kitchen handles the other overloads of `to`. These serve any layout.
MOVES: dict[Any, Handler] = {aten.to.device: _to_device, aten.to.other: _to_other, aten.type_as.default: _to_other}
_HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys(_view_ops(), _as_floats),  # Kitchen's own fallback gives a copy that takes writes and loses them.
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.mm.default: _matmul,
    aten.bmm.default: _bmm,
    aten.addmm.default: _addmm,
    aten.t.default: _t,
    aten.numpy_T.default: _t,
    aten.mT.default: _t,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.expand.default: _expand,
    aten.view.default: _reshape,
    aten._unsafe_view.default: _reshape,
    aten.embedding.default: _embedding,
    **MOVES,
    **dict.fromkeys(_in_place_ops(), _refuse_update),
}


def register_handlers(layout: type) -> None:
    for op, handler in _HANDLERS.items():
        register_layout_op(op, layout)(partial(_dispatch, op, handler))
