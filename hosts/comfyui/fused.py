"""ComfyUI's shortcuts round a layer's `forward`: an activation fused into the layer, and siblings joined into one GEMM.

`comfy.ops.linear_input_act` runs ComfyUI's own INT8 kernel on the stored weight, or else computes the activation apart,
at the size of the MLP's widest tensor. It has no hook, and we change no global of ComfyUI. So each module of our models
that calls it gets a subclass, whose `forward` is the same code with a `comfy` in which that one function is ours.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import comfy.ops
import torch

from ...ops.kernels.call import INPUT_ACTS, activate
from . import internals
from .linear import QuantizedLinear


def linear_input_act(layer: Any, x: torch.Tensor, input_act: str, *args: Any, **kwargs: Any) -> Any:
    """layer(input_act(x)). Newer hosts may ask for residual + residual_scale * that, or for other activations."""
    is_ours = isinstance(layer, QuantizedLinear) and input_act in INPUT_ACTS
    if not is_ours or args or not kwargs.keys() <= {"residual", "residual_scale"}:
        return comfy.ops.linear_input_act(layer, x, input_act, *args, **kwargs)
    if layer.is_wrapped or type(layer).forward is not QuantizedLinear.forward:
        y = layer(activate(x, input_act))
    elif layer.needs_forward:
        y = layer.forward(x, input_act=input_act)
    else:
        return comfy.ops.linear_input_act(layer, x, input_act, **kwargs)
    if kwargs.get("residual") is None:
        return y
    return torch.addcmul(kwargs["residual"], y, kwargs["residual_scale"])


class _ModuleView:
    """A Python module with some of its attributes replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


_COMFY = _ModuleView(comfy, ops=_ModuleView(comfy.ops, linear_input_act=linear_input_act))


def _calls_fused_path(function: Callable[..., Any]) -> bool:
    if not isinstance(function, FunctionType) or function.__globals__.get("comfy") is not comfy:
        return False
    return "linear_input_act" in function.__code__.co_names


@cache
def _fusing_class(base: Any) -> type:
    stock = base.forward
    if not _calls_fused_path(stock):
        return base
    # Without a `__name__`, torch.compile looks a global up in this copy and not in the module of that name.
    scope = {name: value for name, value in stock.__globals__.items() if name != "__name__"} | {"comfy": _COMFY}
    # Compiled code is cached by code object, and must not be shared with models from other loaders.
    fusing = FunctionType(stock.__code__.replace(), scope, stock.__name__, stock.__defaults__, stock.__closure__)
    fusing.__kwdefaults__ = stock.__kwdefaults__
    read = {each.argval for each in dis.get_instructions(stock) if each.opname == "LOAD_GLOBAL"} & scope.keys()
    helpers = tuple((name, scope[name]) for name in read - {"comfy"} if not inspect.ismodule(scope[name]))
    home = inspect.getmodule(stock)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Other packs replace ComfyUI's methods and helpers at any time, and theirs come first.
        if base.forward is not stock or any(getattr(home, name) is not value for name, value in helpers):
            return base.forward(self, *args, **kwargs)
        return fusing(self, *args, **kwargs)

    return type(base.__name__, (base,), {"forward": forward})


def guard_fused_paths(model: torch.nn.Module) -> None:
    """Lets the model's quantized layers take their activation themselves, and keeps ComfyUI from joining them."""
    for module in model.modules():
        built: type = type(module)
        fusing = _fusing_class(built)
        if fusing is not built and any(isinstance(each, QuantizedLinear) for each in module.modules()):
            module.__class__ = fusing
        for group, members in internals.joined_groups(module):
            if any(isinstance(each, QuantizedLinear) for each in members):
                internals.keep_apart(group)
