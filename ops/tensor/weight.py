"""The `QuantizedTensor` that scripts get: one that can also be copied, pickled, offloaded and sharded.

PyTorch and accelerate ask these things of a tensor's class, where a layout has no say. ComfyUI's hosts rebuild plain
`QuantizedTensor`s, and do not use this.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from .handlers import MOVES, PRODUCTS, float_product, with_dtype
from .layout import as_parameter, is_packed
from .parts import assembled, form_of, have_one_form, mapped, parts_of
from .traceable import traceable_linear, traceable_values
from .writes import CANNOT_EDIT, mode_for_views_of, read_only, written_by

aten = torch.ops.aten

RECORD_KEY, RECORD_VERSION = "quantloader_weight", 1
_TORCH_SAVE_PROTOCOL = 2


class Weight(QuantizedTensor):
    @staticmethod
    def __new__(cls: type[Weight], source: Any, layout: str = "", params: Any = None, **_: Any) -> Weight:
        if params is None:
            source, layout, params = source._qdata, source._layout_cls, source._params
        return QuantizedTensor.__new__(cls, source, layout, params)

    def __init__(self, source: Any, layout: str = "", params: Any = None, *, requires_grad: bool | None = None) -> None:
        """From kitchen's three arguments, or from a quantized tensor, whose memory it shares.

        With `requires_grad` it is a parameter: accelerate calls a parameter's class as it would `nn.Parameter`.
        """
        if params is None:
            source, layout, params = source._qdata, source._layout_cls, source._params
        super().__init__(source, layout, params)
        if requires_grad is not None:
            as_parameter(self).requires_grad_(requires_grad)

    def _copy_with(self, *args: Any, **kwargs: Any) -> Weight:
        return _adopted(super()._copy_with(*args, **kwargs))

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Weight:
        return _adopted(QuantizedTensor.__tensor_unflatten__(*args))

    def dequantize(self) -> torch.Tensor:
        is_traced = type(self._qdata) is not torch.Tensor
        return traceable_values(self) if is_traced and not is_packed(self) else super().dequantize()

    @property
    def data(self) -> Weight:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Offloading hooks move a parameter this way. Torch alone would take the new device and keep the old codes."""
        if not isinstance(value, QuantizedTensor):
            raise RuntimeError(CANNOT_EDIT)
        with mode_for_views_of(self), torch._C._DisableTorchDispatch():
            torch._C.TensorBase.data.__set__(self, Weight(value))  # type: ignore[attr-defined]
        for name in [name for name in vars(self) if name.startswith("_param_")]:  # Kitchen's copies, for tracing.
            delattr(self, name)
        self._qdata, self._layout_cls, self._params = value._qdata, value._layout_cls, value._params

    def storage(self) -> Any:
        """safetensors asks for this before it writes as many bytes as floats would take, from past the codes' end."""
        raise RuntimeError(
            "A quantized weight is several tensors, and cannot be written as one. Call save_pretrained on the model "
            "that load_model was given, or save quantloader.checkpoint_tensors(model)."
        )

    def share_memory_(self) -> Weight:
        if self.device.type == "cpu" and not self.is_shared():
            self.data = mapped(self, lambda part: part.clone().share_memory_())  # Codes may be a mapped file.
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in parts_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Weight:
        return Weight(mapped(self, torch.clone), requires_grad=self._as_parameter_needs_grad())

    def _as_parameter_needs_grad(self) -> bool | None:
        return self.requires_grad if isinstance(self, torch.nn.Parameter) else None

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
        return from_record, (record, self._as_parameter_needs_grad())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = _HANDLERS.get(func)
        if handler is not None and (result := handler(func, *args, **kwargs)) is not NotImplemented:
            return result
        if func._schema.is_mutable and any(isinstance(each, cls) for each in written_by(func, args, kwargs)):
            raise RuntimeError(CANNOT_EDIT)
        if not (func.is_view and isinstance(args[0], cls)):
            return super().__torch_dispatch__(func, types, args, kwargs)
        with mode_for_views_of(args[0]):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            return _as_view(result) if torch.is_tensor(result) else [_as_view(each) for each in result]


def _adopted(tensor: QuantizedTensor) -> Weight:
    tensor.__class__ = Weight
    return tensor


def _as_view(tensor: torch.Tensor) -> torch.Tensor:
    return _adopted(tensor) if isinstance(tensor, QuantizedTensor) else read_only(tensor)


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
    return Weight(assembled(record["form"], parts, record["dtype"]), requires_grad=requires_grad)


def _alias(_: Any, weight: Weight) -> Weight:
    """Kitchen's `detach` shares the codes and copies the scales, so a write to it would reach half of the weight."""
    with mode_for_views_of(weight):
        return Weight(weight)


def _as_strided(op: Any, weight: Weight, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Any:
    is_same = tuple(size) == weight.shape and tuple(stride) == weight.stride() and not offset
    return _alias(op, weight) if is_same else NotImplemented


def _copy(_: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(target, QuantizedTensor):
        return target.copy_(with_dtype(source, torch.float32).dequantize(), non_blocking)
    if not isinstance(source, QuantizedTensor):
        raise RuntimeError(CANNOT_EDIT)
    if not have_one_form(target, source):
        raise RuntimeError("Cannot copy between quantized weights of two formats. Use the module's load_state_dict.")
    for old, new in zip(parts_of(target), parts_of(source), strict=True):
        old.copy_(new, non_blocking)
    return target


def _record_stream(op: Any, weight: Weight, stream: torch.Stream) -> None:
    for part in parts_of(weight):
        op(part, stream)


def _pin(op: Any, weight: Weight, *args: Any) -> Weight:
    return _adopted(mapped(weight, lambda part: op(part, *args)))


def _cast(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Copies, as outside inference_mode. A layout's cast shares the codes, so writes would reach the original."""
    return op.decompose(*args, **kwargs)


def _unchanged(_: Any, weight: Weight, *__: Any) -> Weight:
    return weight


def _flipped(weight: Weight) -> Weight:
    params = weight._params
    flipped = replace(params, orig_shape=params.orig_shape[::-1], transposed=not params.transposed)
    with mode_for_views_of(weight):
        return Weight(weight._qdata, weight._layout_cls, flipped)


def _kitchen_t(_: Any, weight: Weight) -> Any:
    return _flipped(weight) if hasattr(weight._params, "transposed") else NotImplemented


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
    params = replace((_flipped(weight) if is_transposed else weight)._params, orig_dtype=x.dtype)
    upright = QuantizedTensor(weight._qdata, weight._layout_cls, params)
    return traceable_linear(x, upright, None if bias is None else bias.to(x.dtype))


def _for_fsdp(op: Any, weight: Weight, *args: Any, **kwargs: Any) -> Any:
    from .shards import as_shard, called_by_fsdp  # It imports this module.

    return op(as_shard(weight), *args, **kwargs) if called_by_fsdp() else NotImplemented


# A handler gets the op and its arguments, and returns NotImplemented to leave it to the layout.
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default), _alias),
    aten.as_strided.default: _as_strided,
    aten.copy_.default: _copy,
    aten.record_stream.default: _record_stream,
    **dict.fromkeys((aten.pin_memory.default, aten._pin_memory.default), _pin),
    **dict.fromkeys((*MOVES, aten.to.dtype, aten.to.dtype_layout), _cast),
    **dict.fromkeys((aten.detach_.default, aten.requires_grad_.default), _unchanged),  # They write no value.
    aten.t.default: _kitchen_t,
    **dict.fromkeys(PRODUCTS, _kitchen_product),
    **dict.fromkeys((aten.chunk.default, aten.split.Tensor, aten.new_zeros.default), _for_fsdp),
}
