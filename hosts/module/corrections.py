"""A file's `Corrections` on any `nn.Linear`.

They are unsaved buffers under the file's names, so they move and offload with the layer. Much model code multiplies by
`layer.weight` instead of calling the layer, so while the model runs, that attribute stands for the whole weight.
"""

from __future__ import annotations

import threading
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn
from torch.utils._pytree import tree_map_only

from ...loaders.corrections import SMOOTHING, Corrections
from ...ops.linear import linear
from ...ops.lora.side_branch import SideBranch
from ...ops.tensor.handlers import MOVES
from ...ops.tensor.weight import Weight
from ...ops.tensor.writes import mode_for_views_of

aten = torch.ops.aten

Stored = dict[str, torch.Tensor]  # A layer's corrections as a file has them, by suffix.

_INSTALLED = "_quantloader_corrections"
_KEEP_CODES = {*MOVES, aten.to.dtype, aten.to.dtype_layout, aten._to_copy.default, aten.detach.default}


def copy_to(stored: Stored, device: torch.device, dtype: torch.dtype) -> Stored:
    """The smoothing keeps its precision."""
    return {name: each.to(device, None if name == SMOOTHING else dtype, copy=True) for name, each in stored.items()}


def correction_tensors(layer: nn.Module) -> Stored:
    """Those that `set_corrections` gave the layer."""
    return {name: getattr(layer, name) for name in getattr(layer, _INSTALLED, ())}


def _corrections_of(layer: nn.Module) -> Corrections:
    return Corrections.from_stored(correction_tensors(layer))


def _multiply(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, corrections: Corrections
) -> torch.Tensor:
    """x @ whole_weight.T + bias, on the weight's kernel."""
    y, term = linear(x, weight, bias, smoothing=corrections.smoothing), corrections.low_rank
    if term is None:
        return y
    gains = x.new_ones((1, term.stacked_rank), dtype=torch.float32)
    return SideBranch(term.down.t(), term.up.t(), gains).add_to(y, x)


class _WholeWeight(QuantizedTensor):
    """A weight with its corrections. `F.linear` keeps its kernel, and a move its codes. All else gets floats."""

    corrections: Corrections

    @classmethod
    def of(cls, weight: QuantizedTensor, corrections: Corrections) -> _WholeWeight:
        whole = cls(weight._qdata, weight._layout_cls, weight._params)
        whole.corrections = corrections
        return whole

    def dequantize(self) -> torch.Tensor:
        return self.corrections.whole_weight(Weight(self), self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear and len(args) > 1 and isinstance(args[1], cls):
                x, weight, bias = (*args, kwargs.get("bias"))[:3]
                return _multiply(x, Weight(weight), bias, weight.corrections)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0], kwargs or {}
        with mode_for_views_of(first) if func.is_view else nullcontext():
            if isinstance(first, cls) and (func in _KEEP_CODES or func._schema.is_mutable):
                result = func(Weight(first), *args[1:], **kwargs)
                return cls.of(result, first.corrections) if isinstance(result, QuantizedTensor) else result
            args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
            return func(*args, **kwargs)


class _Calls(threading.local):
    """The modules around a corrected layer whose call is under way, by id, the outermost first."""

    def __init__(self) -> None:
        self.modules: list[int] = []


_calls = _Calls()


def _begin_call(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _end_call(module)  # Torch runs no hook after a KeyboardInterrupt.
        _calls.modules.append(id(module))


def _end_call(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling() and id(module) in _calls.modules:
        del _calls.modules[_calls.modules.index(id(module)) :]


def _track_calls(module: nn.Module) -> None:
    if _begin_call not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_begin_call, prepend=True)
        module.register_forward_hook(_end_call, always_call=True)


def track_calls(model: nn.Module) -> None:
    """Lets each corrected layer know when code of a module around it is running."""
    for name, layer in model.named_modules():
        if correction_tensors(layer):
            path = name.split(".")
            for depth in range(len(path)):
                _track_calls(model.get_submodule(".".join(path[:depth])))


class _Corrected(nn.Module):
    """Goes before a layer's own class."""

    @property
    def weight(self) -> Any:
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        weight: Any = self._parameters["weight"]
        if not getattr(self, _INSTALLED) or not (torch.compiler.is_compiling() or _calls.modules):
            return weight
        if isinstance(weight, QuantizedTensor) and not torch.compiler.is_compiling():
            return _WholeWeight.of(weight, _corrections_of(self))
        if isinstance(weight, QuantizedTensor) or type(weight) is nn.Parameter:
            return _corrections_of(self).whole_weight(weight, weight.dtype)
        return weight  # One rank's share of it.

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time by its name."""
        return _blank_layer, (type(self).__bases__[-1],), self.__getstate__()


def _forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
    return _multiply(input, layer._parameters["weight"], layer.bias, _corrections_of(layer))


@cache
def _corrected_class(base: Any) -> type:
    """A class with a `forward` of its own keeps it, and reaches the corrections through `weight`."""
    forward = _forward if base.forward is nn.Linear.forward else base.forward
    return type(base.__name__, (_Corrected, base), {"forward": forward})


def _blank_layer(base: type) -> Any:
    return object.__new__(_corrected_class(base))


def set_corrections(layer: nn.Module, corrections: Stored) -> None:
    """In place of those of any earlier load."""
    if not corrections and not isinstance(layer, _Corrected):
        return
    for name in correction_tensors(layer):
        delattr(layer, name)
    for name, tensor in corrections.items():
        layer.register_buffer(name, tensor, persistent=False)
    vars(layer)[_INSTALLED] = tuple(corrections)
    if not isinstance(layer, _Corrected):
        base: type = type(layer)
        layer.__class__ = _corrected_class(base)
    _track_calls(layer)
