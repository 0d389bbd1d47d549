"""Packed weights on their way through host code that expects floats."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..loaders.errors import CheckpointError
from ..ops.packed import PackedWeight, crop_padding
from ..ops.select import selector


@dataclass
class Delivery:
    path: str
    name: str
    weight: PackedWeight
    pre_quant_scale: torch.Tensor | None
    low_rank: tuple[torch.Tensor, torch.Tensor] | None = None  # `down` and `up` of a term outside the codes.
    arrived: bool = False  # It reached the model, packed or not.
    unpacked: bool = False  # The host computed with it, so the model holds it as floats.

    @property
    def is_plain(self) -> bool:
        """Whether the codes are the whole weight."""
        return self.pre_quant_scale is None and self.low_rank is None

    def values(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        values = selector.dequantize(self.weight, dtype if dtype.itemsize > 1 else torch.bfloat16)
        if self.pre_quant_scale is not None:
            values.mul_(self.pre_quant_scale)
        if self.low_rank is not None:
            down, up = self.low_rank
            values[: up.shape[0], : down.shape[1]].add_(up @ down)  # The codes may be padded.
        return values

    def unpack(self) -> torch.Tensor:
        self.arrived = self.unpacked = True
        return self.values()

    def fit(self, shape: tuple[int, ...]) -> None:
        """Cuts off the padding, given the shape that the model has for this layer."""
        weight = crop_padding(self.weight, (shape[0], shape[1])) if len(shape) == 2 else None
        if weight is None:
            held, wanted = ("x".join(map(str, size)) for size in (self.weight.scheme.shape, shape))
            cause = f"The weight is {held}, but the model needs {wanted}."
            raise CheckpointError(self.path, cause, "Check that the file was made for this model.", self.name)
        self.weight, self.arrived = weight, True
        if self.pre_quant_scale is not None:
            self.pre_quant_scale = self.pre_quant_scale[: shape[1]]


class Deferred(torch.Tensor):
    """Looks like a float weight, whose values are worked out only if something computes with it."""

    compute: Callable[[], torch.Tensor]
    kept: torch.Tensor | None = None  # The values, once they may have been written to.

    @staticmethod
    def __new__(cls: type[Deferred], shape: torch.Size, compute: Callable[[], torch.Tensor]) -> Deferred:
        deferred = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        deferred.compute = compute
        return deferred

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)})"

    def unpack(self) -> torch.Tensor:
        return self.compute() if self.kept is None else self.kept

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func is torch.ops.aten.detach.default:  # `nn.Parameter` insists on getting the same class back.
            detached = torch.Tensor._make_wrapper_subclass(cls, first.shape, dtype=first.dtype)
            vars(detached).update(vars(first))
            return detached
        if isinstance(first, Deferred) and (func.is_view or func._schema.is_mutable):
            first.kept = first.unpack()  # Or `weight[:] = ...` would change a temporary.
        args, kwargs = tree_map_only(Deferred, Deferred.unpack, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class Pending(Deferred):
    """A weight that is being loaded. It stays packed if it reaches one of our layers untouched.

    ComfyUI renames, splits and fuses weights as it loads some models, and copies them into modules that are not
    ours. On a `QuantizedTensor` those steps raise or write into a temporary, and they drop `pre_quant_scale`.
    """

    delivery: Delivery

    @staticmethod
    def __new__(cls: type[Pending], delivery: Delivery) -> Pending:
        pending = torch.Tensor._make_wrapper_subclass(cls, delivery.weight.scheme.shape, dtype=torch.bfloat16)
        pending.delivery, pending.compute = delivery, delivery.unpack
        return pending


def unpack_leftovers(model: torch.nn.Module) -> None:
    """Replaces each `Pending` that was assigned to a module as it was."""
    for module in model.modules():
        for name, tensor in list(module._parameters.items()):
            if isinstance(tensor, Pending):
                setattr(module, name, torch.nn.Parameter(tensor.unpack(), requires_grad=False))
        for name, buffer in list(module._buffers.items()):
            if isinstance(buffer, Pending):
                setattr(module, name, buffer.unpack())
