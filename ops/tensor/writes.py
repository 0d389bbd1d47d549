"""Makes sure that no write to a packed weight is lost in silence."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

CANNOT_EDIT = (
    "Cannot edit a quantized weight in place: it holds codes and scales, not floats. Leave a LoRA unfused, where it "
    "runs beside the kernel, or merge it into the file with `quantloader convert --lora`. To train or edit a layer, "
    "give it floats first: layer.weight = torch.nn.Parameter(layer.weight.dequantize())."
)


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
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
        if any(isinstance(operand, cls) for operand in written_by(func, args, kwargs)):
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
