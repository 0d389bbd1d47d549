"""Makes sure that a write to a quantized weight works or raises.

Kitchen runs an op that it does not know on a decoded copy, so `mul_`, `out=` and writes to a slice would be lost.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..kernels.call import forget_prepared
from .kitchen import have_one_form, map_parts, parts_of, with_dtype

aten = torch.ops.aten

Guarded = TypeVar("Guarded", bound="GuardedTensor")

CANNOT_EDIT = (
    "Cannot edit a quantized weight in place: it holds codes and scales, not floats. Apply the change as a LoRA or a "
    "model patch, merge it into the file with `quantloader convert --lora`, or use a 16-bit checkpoint. A script can "
    "give the layer floats first: layer.weight = torch.nn.Parameter(layer.weight.dequantize())."
)


def _written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The operands that the op's schema says it changes."""
    written = []
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written += tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
    return written


def mode_for_views_of(base: torch.Tensor) -> AbstractContextManager[Any]:
    """A view shares its base's version counter, which only tensors from outside inference_mode have."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(base.is_inference())


class FloatView(torch.Tensor):
    """A slice or reshape of a packed weight. It is a decoded copy, so a write to it would never reach the weight."""

    floats: torch.Tensor
    cut_from: tuple[QuantizedTensor, range] | None = None  # The weight and its rows, if `chunk` made this.

    @staticmethod
    def __new__(cls: type[FloatView], floats: torch.Tensor) -> FloatView:
        view = torch.Tensor._make_subclass(cls, floats)
        view.floats = floats
        return view

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.floats)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """A module casts or moves its parameters this way, and one may have been made from a slice."""
        floats = value.floats if isinstance(value, FloatView) else value.detach()
        with mode_for_views_of(self), torch._C._DisableTorchDispatch():
            torch._C.TensorBase.data.__set__(self, FloatView(floats))  # type: ignore[attr-defined]
        self.floats = floats

    def tolist(self) -> Any:
        return self.floats.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.floats.numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.floats.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.floats.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(operand, cls) for operand in _written_by(func, args, kwargs)):
            raise RuntimeError(CANNOT_EDIT)
        plain_args, plain_kwargs = tree_map_only(cls, lambda view: view.floats, (args, kwargs))
        if not (func.is_view and isinstance(args[0], cls)):
            return func(*plain_args, **plain_kwargs)

        def guarded(result: torch.Tensor) -> torch.Tensor:  # Ops such as `to` and `contiguous` may also copy.
            return cls(result) if result.untyped_storage() is plain_args[0].untyped_storage() else result

        with mode_for_views_of(args[0]):
            return tree_map_only(torch.Tensor, guarded, func(*plain_args, **plain_kwargs))


def read_only(decoded: torch.Tensor) -> torch.Tensor:
    """What a view op gave for a weight's decoded values. A compiler's stand-ins stay as they are."""
    return FloatView(decoded) if type(decoded) is torch.Tensor else decoded


class LazyFloats(torch.Tensor):
    """Read-only values with the shape, dtype and device of `like`, worked out only if something computes with them."""

    compute: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(cls: type[LazyFloats], like: torch.Tensor, compute: Callable[[], torch.Tensor]) -> LazyFloats:
        lazy = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        lazy.compute = compute
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda lazy: FloatView(lazy.compute()), (args, kwargs or {}))
        return func(*args, **kwargs)


class GuardedTensor(QuantizedTensor):
    """A layer's weight, in any layout. It takes another quantized weight by `copy_` or `.data =`, and no other write.

    This has to be a class: a layout has no say in `.data =` or `copy_`, and kitchen's layouts are not ours to change.
    """

    _is_blank = False  # From `empty_like`. No kernel has seen it, so filling it makes nothing out of date.

    @staticmethod
    def __new__(cls: type[Guarded], source: Any, layout: str = "", params: Any = None, **_: Any) -> Guarded:
        if params is None:
            source, layout, params = source._qdata, source._layout_cls, source._params
        return QuantizedTensor.__new__(cls, source, layout, params)

    def __init__(self, source: Any, layout: str = "", params: Any = None, *, requires_grad: bool | None = None) -> None:
        """From kitchen's three arguments, or from a quantized tensor, whose memory it shares.

        With `requires_grad` it is a parameter: accelerate and WanVideoWrapper call a parameter's class that way.
        """
        if params is None:
            source, layout, params = source._qdata, source._layout_cls, source._params
        super().__init__(source, layout, params)
        if requires_grad is not None:
            self._is_param = True
            self.requires_grad_(requires_grad)

    @classmethod
    def adopt(cls: type[Guarded], tensor: QuantizedTensor) -> Guarded:
        """Gives that very tensor this class."""
        tensor.__class__ = cls
        return tensor

    def _copy_with(self: Guarded, *args: Any, **kwargs: Any) -> Guarded:
        return self.adopt(super()._copy_with(*args, **kwargs))

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> GuardedTensor:
        return GuardedTensor.adopt(QuantizedTensor.__tensor_unflatten__(*args))

    @property
    def data(self: Guarded) -> Guarded:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Torch alone would take the new device and dtype, and keep the old codes."""
        if not isinstance(value, QuantizedTensor):
            raise RuntimeError(CANNOT_EDIT)
        if not self._has_values_of(value):
            forget_prepared()
        with mode_for_views_of(self), torch._C._DisableTorchDispatch():
            torch._C.TensorBase.data.__set__(self, type(self)(value))  # type: ignore[attr-defined]
        for name in [name for name in vars(self) if name.startswith("_param_")]:  # Kitchen's copies, for tracing.
            delattr(self, name)
        self._qdata, self._layout_cls, self._params = value._qdata, value._layout_cls, value._params

    def _has_values_of(self, other: QuantizedTensor) -> bool:
        """Whether what kernels have worked out about this weight may be kept when it takes `other`'s place."""
        return list(map(id, parts_of(self))) == list(map(id, parts_of(other)))

    def _requires_grad_if_parameter(self) -> bool | None:
        return self.requires_grad if isinstance(self, torch.nn.Parameter) else None

    def __deepcopy__(self: Guarded, memo: dict[int, Any]) -> Guarded:
        return type(self)(map_parts(self, torch.clone), requires_grad=self._requires_grad_if_parameter())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _HANDLERS:
            return _HANDLERS[func](func, *args, **kwargs)
        if func._schema.is_mutable and any(isinstance(each, cls) for each in _written_by(func, args, kwargs)):
            raise RuntimeError(CANNOT_EDIT)
        if not func.is_view or func.overloadpacket is aten.to or not isinstance(args[0], cls):
            return super().__torch_dispatch__(func, types, args, kwargs)

        def guard(view: torch.Tensor) -> torch.Tensor:
            return cls.adopt(view) if isinstance(view, QuantizedTensor) else read_only(view)

        with mode_for_views_of(args[0]):
            return tree_map_only(torch.Tensor, guard, super().__torch_dispatch__(func, types, args, kwargs))


GuardedTensor.__name__ = "QuantizedTensor"  # ComfyUI pins a weight only if its class has this name.


def alias(_: Any, weight: Guarded) -> Guarded:
    """Kitchen's `detach` shares the codes and copies the scales, so a write to it would reach half of the weight."""
    with mode_for_views_of(weight):
        return type(weight)(weight)


def _empty_like(op: Any, weight: GuardedTensor, **kwargs: Any) -> GuardedTensor:
    blank = QuantizedTensor.__torch_dispatch__(op, (QuantizedTensor,), (weight,), kwargs)
    blank._is_blank = True
    return blank


def _copy(op: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(target, QuantizedTensor):
        return target.copy_(with_dtype(source, torch.float32).dequantize(), non_blocking)
    if not isinstance(source, QuantizedTensor):
        raise RuntimeError(CANNOT_EDIT)
    # ComfyUI's buffers, which it fills at every call of an offloaded layer.
    if not isinstance(target, GuardedTensor) or target.__dict__.pop("_is_blank", False):
        return QuantizedTensor.__torch_dispatch__(op, (), (target, source), {"non_blocking": non_blocking})
    if not have_one_form(target, source):
        raise RuntimeError("Cannot copy between quantized weights of two formats. Use the module's load_state_dict.")
    for old, new in zip(parts_of(target), parts_of(source), strict=True):
        old.copy_(new, non_blocking)
    forget_prepared()
    return target


def _record_stream(op: Any, weight: GuardedTensor, stream: torch.Stream) -> None:
    for part in parts_of(weight):
        op(part, stream)


def _pin(op: Any, weight: Guarded, *args: Any) -> Guarded:
    return weight.adopt(map_parts(weight, lambda part: op(part, *args)))


def _keep(_: Any, weight: Guarded, *__: Any) -> Guarded:
    return weight


# A handler gets the op and its arguments.
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default), alias),
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
    aten.record_stream.default: _record_stream,
    **dict.fromkeys((aten.pin_memory.default, aten._pin_memory.default), _pin),
    **dict.fromkeys((aten.detach_.default, aten.requires_grad_.default), _keep),  # They write no value.
}
