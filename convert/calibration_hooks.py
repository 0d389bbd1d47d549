"""Finding a model's linear layers, and what goes into them."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def own_name(name: str) -> str:
    """Without what torch.compile puts into it."""
    return name.replace("_orig_mod.", "")


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """ComfyUI's quantized layers do not derive from `nn.Linear`."""
    return {
        own_name(name): module
        for name, module in model.named_modules()
        if hasattr(module, "in_features") and hasattr(module, "out_features") and hasattr(module, "weight")
    }


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    x = args[0] if args else next(iter(kwargs.values()))
    return x.detach().dequantize() if hasattr(x, "_qdata") else x.detach()
