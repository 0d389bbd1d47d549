"""Quantized weights on their way through ComfyUI's loading code, which expects floats.

ComfyUI renames, splits and fuses weights as it loads some models, and copies them into modules that are not ours. A
scale under a key of its own would stay behind. So a layer of any format travels as one tensor, under its weight's key.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ...loaders.checkpoint import KitchenLayerSpec
from ...loaders.corrections import Corrections
from ...ops.packed import PackedWeight
from ...ops.tensor.layout import wrap

PACKED, EXPANDED = "packed", "expanded"


class LazyTensor(torch.Tensor):
    """Looks like a float tensor. Its values are worked out only if something computes with it."""

    compute: Callable[[], torch.Tensor]
    written: torch.Tensor | None = None  # The values, once they may have been written to.

    @staticmethod
    def __new__(cls: type[LazyTensor], shape: torch.Size, compute: Callable[[], torch.Tensor]) -> LazyTensor:
        lazy = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        lazy.compute = compute
        return lazy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)})"

    def expand_values(self) -> torch.Tensor:
        return self.compute() if self.written is None else self.written

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func is torch.ops.aten.detach.default:  # `nn.Parameter` insists on getting the same class back.
            detached = torch.Tensor._make_wrapper_subclass(cls, first.shape, dtype=first.dtype)
            vars(detached).update(vars(first))
            return detached
        if isinstance(first, LazyTensor) and (func.is_view or func._schema.is_mutable):
            first.written = first.expand_values()  # Or `weight[:] = ...` would change a temporary.
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.expand_values, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class LazyWeight(LazyTensor):
    """A file's quantized layer. It stays packed if it reaches one of our modules untouched."""

    path: str
    layer: str
    stored: PackedWeight | KitchenLayerSpec
    corrections: Corrections
    uses: set[str]  # PACKED, EXPANDED, or neither if ComfyUI dropped it. Detached copies share this.

    @staticmethod
    def __new__(
        cls: type[LazyWeight],
        path: str,
        layer: str,
        stored: PackedWeight | KitchenLayerSpec,
        corrections: Corrections,
    ) -> LazyWeight:
        uses: set[str] = set()

        def compute() -> torch.Tensor:
            uses.add(EXPANDED)
            weight = wrap(stored, torch.float32) if isinstance(stored, PackedWeight) else stored.load(torch.float32)
            return corrections.whole_weight(weight, torch.float32)

        shape = stored.scheme.shape if isinstance(stored, PackedWeight) else stored.shape
        lazy = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bfloat16)
        lazy.path, lazy.layer, lazy.stored, lazy.corrections = path, layer, stored, corrections
        lazy.uses, lazy.compute = uses, compute
        return lazy


def expand_leftovers(model: torch.nn.Module) -> None:
    """Replaces each `LazyWeight` that was assigned to a module as it was."""
    for module in model.modules():
        for name, tensor in list(module._parameters.items()):
            if isinstance(tensor, LazyWeight):
                setattr(module, name, torch.nn.Parameter(tensor.expand_values(), requires_grad=False))
        for name, buffer in list(module._buffers.items()):
            if isinstance(buffer, LazyWeight):
                setattr(module, name, buffer.expand_values())
