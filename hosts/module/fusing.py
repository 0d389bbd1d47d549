"""A guard on diffusers' fusing of attention projections, which builds float layers from the weights alone."""

from __future__ import annotations

import warnings
from typing import Any

from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from .corrections import correction_tensors

_METHODS = ("fuse_qkv_projections", "fuse_projections")  # A whole model's, and one attention module's.


def _projections(module: nn.Module) -> dict[str, nn.Module]:
    return {
        f"{name}.{child_name}".lstrip("."): child
        for name, attention in module.named_modules()
        if hasattr(type(attention), "fuse_projections")
        for child_name, child in attention.named_children()
    }


class _GuardedFusing:
    """Stands in for one module's method."""

    def __init__(self, module: nn.Module, method: str) -> None:
        self.module, self.method = module, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        projections = _projections(self.module)
        for name, layer in projections.items():
            if lost := correction_tensors(layer):
                raise RuntimeError(
                    f"Fusing the projections would drop {name}.{next(iter(lost))}, and change the model's output. "
                    "Leave them unfused."
                )
        if any(isinstance(getattr(layer, "weight", None), QuantizedTensor) for layer in projections.values()):
            warnings.warn(
                "Fused projections are floats: they take more memory, and lose their quantized kernels.", stacklevel=2
            )
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)


def guard_fusing(module: nn.Module) -> None:
    for part in module.modules():
        for method in _METHODS:
            if hasattr(type(part), method):
                vars(part)[method] = _GuardedFusing(part, method)
