"""The `QuantizedTensor` that scripts get: one that can also be pickled, shared between processes and sharded.

PyTorch and accelerate ask these things of a tensor's class, where a layout has no say.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from . import shards
from .custom_ops import traceable_linear, traceable_values
from .handlers import MOVES, PRODUCTS, float_product
from .kitchen import assemble, form_of, map_parts, parts_of
from .layout import is_packed
from .writes import GuardedTensor, alias, mode_for_views_of

aten = torch.ops.aten

RECORD_KEY, RECORD_VERSION = "quantloader_weight", 1
_TORCH_SAVE_PROTOCOL = 2


class Weight(GuardedTensor):
    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Weight:
        return Weight.adopt(QuantizedTensor.__tensor_unflatten__(*args))

    def dequantize(self) -> torch.Tensor:
        is_traced = type(self._qdata) is not torch.Tensor
        return traceable_values(self) if is_traced and not is_packed(self) else super().dequantize()

    def _has_values_of(self, other: QuantizedTensor) -> bool:
        """Offloading hooks move weights by `.data =` at every call. Kernels know a script's weight by its codes."""
        return other.device != self.device or super()._has_values_of(other)

    def storage(self) -> Any:
        """safetensors asks for this before it writes as many bytes as floats would take, from past the codes' end."""
        raise RuntimeError(
            "A quantized weight is several tensors, and cannot be written as one. Call save_pretrained on the model "
            "that load_model was given, or save quantloader.checkpoint_tensors(model)."
        )

    def share_memory_(self) -> Weight:
        if self.device.type == "cpu" and not self.is_shared():
            self.data = map_parts(self, lambda part: part.clone().share_memory_())  # Codes may be a mapped file.
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in parts_of(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Safe `torch.load` builds no class that is not on torch's global list, so a state dict gets plain records."""
        parts = parts_of(self)
        record = {
            RECORD_KEY: RECORD_VERSION,
            "form": form_of(self),
            "dtype": self.dtype,
            "parts": [_picklable(part) for part in parts],
            "part_dtypes": [part.dtype for part in parts],
        }
        if protocol == _TORCH_SAVE_PROTOCOL and not isinstance(self, torch.nn.Parameter):
            return OrderedDict, (), None, None, iter(record.items())
        return from_record, (record, self._requires_grad_if_parameter())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = _HANDLERS.get(func)
        if handler is not None and (result := handler(func, *args, **kwargs)) is not NotImplemented:
            return result
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func in (aten.chunk.default, aten.split.Tensor):
            shards.note_pieces(args[0], result)
        return result


def _picklable(part: torch.Tensor) -> torch.Tensor:
    """Pickle writes all of a view's storage, and cannot read FP8 back."""
    if part.untyped_storage().nbytes() > part.nbytes:
        part = part.clone()
    return part.view(torch.uint8) if part.element_size() == 1 else part


def is_record(value: object) -> bool:
    return isinstance(value, Mapping) and RECORD_KEY in value


def from_record(record: Mapping[str, Any], requires_grad: bool | None = None) -> Weight:
    if record[RECORD_KEY] != RECORD_VERSION:
        raise ValueError("A newer quantloader saved this weight. Please update the pack.")
    parts = [part.view(dtype) for part, dtype in zip(record["parts"], record["part_dtypes"], strict=True)]
    return Weight(assemble(record["form"], parts, record["dtype"]), requires_grad=requires_grad)


def _as_strided(op: Any, weight: Weight, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Any:
    is_same = tuple(size) == weight.shape and tuple(stride) == weight.stride() and not offset
    return alias(op, weight) if is_same else NotImplemented


def _cast(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Copies, as outside inference_mode. A layout's cast shares the codes, so writes would reach the original."""
    return op.decompose(*args, **kwargs)


def _flip(weight: Weight) -> Weight:
    params = weight._params
    flipped = replace(params, orig_shape=params.orig_shape[::-1], transposed=not params.transposed)
    with mode_for_views_of(weight):
        return Weight(weight._qdata, weight._layout_cls, flipped)


def _kitchen_t(_: Any, weight: Weight) -> Any:
    return _flip(weight) if hasattr(weight._params, "transposed") else NotImplemented


def _kitchen_product(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Brings a layer in one of kitchen's layouts to its `linear` kernel, and every other product to floats."""
    quantized = [arg for arg in args if isinstance(arg, QuantizedTensor)]
    if len(quantized) != 1 or is_packed(quantized[0]):
        return NotImplemented
    if op is aten.addmm.default:
        bias, x, weight = args
    else:
        x, weight, bias = (*args, None)[:3]
    is_transposed = getattr(quantized[0]._params, "transposed", False)
    is_layer = weight is quantized[0] and is_transposed != (op is aten.linear.default)
    if not is_layer or kwargs or (bias is not None and bias.dim() != 1):
        return float_product(op, args, kwargs)
    params = replace((_flip(weight) if is_transposed else weight)._params, orig_dtype=x.dtype)
    upright = QuantizedTensor(weight._qdata, weight._layout_cls, params)
    return traceable_linear(x, upright, None if bias is None else bias.to(x.dtype))


# A handler gets the op and its arguments, and returns NotImplemented to leave it to the layout.
_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.as_strided.default: _as_strided,
    **dict.fromkeys((*MOVES, aten.to.dtype, aten.to.dtype_layout), _cast),
    aten.t.default: _kitchen_t,
    **dict.fromkeys(PRODUCTS, _kitchen_product),
    aten.new_zeros.default: shards.new_share,
}
