"""What a file keeps beside a layer's weight, AWQ's smoothing and SVDQuant's low-rank term, on any `nn.Linear`.

They are unsaved buffers under the file's names, so they move and offload with the layer. Much model code multiplies by
`layer.weight` instead of calling the layer, so while the model runs, that attribute stands for the whole weight.
"""

from __future__ import annotations

import threading
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn
from torch.utils._pytree import tree_map_only

from ...loaders.families.renaming import SMOOTHING
from ...loaders.save import LOW_RANK_KEYS
from ...ops.kernels.call import smooth
from ...ops.linear import linear
from ...ops.lora.side_branch import SideBranch
from ...ops.tensor.handlers import MOVES
from ...ops.tensor.weight import Weight
from ...ops.tensor.writes import mode_for_views_of
from ..layer import float_weight

aten = torch.ops.aten

_INSTALLED = "_quantloader_corrections"
_KEEP_CODES = {*MOVES, aten.to.dtype, aten.to.dtype_layout, aten._to_copy.default, aten.detach.default}


@dataclass(frozen=True)
class Corrections:
    """The layer's whole weight is `(weight + up @ down) * smoothing`, as in a file."""

    smoothing: torch.Tensor | None = None  # [K]
    low_rank: tuple[torch.Tensor, torch.Tensor] | None = None  # `down` [rank, K] and `up` [N, rank].

    def __bool__(self) -> bool:
        return self.smoothing is not None or self.low_rank is not None

    def to(self, device: torch.device, dtype: torch.dtype) -> Corrections:
        smoothing = None if self.smoothing is None else self.smoothing.to(device, copy=True)
        if self.low_rank is None:
            return Corrections(smoothing)
        down, up = self.low_rank
        return Corrections(smoothing, (down.to(device, dtype, copy=True), up.to(device, dtype, copy=True)))

    def whole_weight(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.low_rank is None:
            return float_weight(weight, self.smoothing, dtype)
        down, up = self.low_rank
        return float_weight(weight, self.smoothing, dtype, (smooth(down, self.smoothing), up))

    def multiply(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """x @ whole_weight.T + bias, on the weight's kernel."""
        if self.low_rank is None:
            return linear(x, weight, bias, smoothing=self.smoothing)
        down, up = self.low_rank
        x = smooth(x, self.smoothing)
        branch = SideBranch(down.t(), up.t(), x.new_ones((1, len(down)), dtype=torch.float32))
        return branch.add_to(linear(x, weight, bias), x)


def correction_tensors(layer: nn.Module) -> dict[str, torch.Tensor]:
    """Those that `set_corrections` gave the layer, under the names that a file has for them."""
    return {name: getattr(layer, name) for name in getattr(layer, _INSTALLED, ())}


def _corrections_of(layer: nn.Module) -> Corrections:
    tensors = correction_tensors(layer)
    if LOW_RANK_KEYS[0] not in tensors:
        return Corrections(tensors.get(SMOOTHING))
    return Corrections(tensors.get(SMOOTHING), (tensors[LOW_RANK_KEYS[0]], tensors[LOW_RANK_KEYS[1]]))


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
                return weight.corrections.multiply(x, Weight(weight), bias)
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
    return _corrections_of(layer).multiply(input, layer._parameters["weight"], layer.bias)


@cache
def _corrected_class(base: Any) -> type:
    """A class with a `forward` of its own keeps it, and reaches the corrections through `weight`."""
    forward = _forward if base.forward is nn.Linear.forward else base.forward
    return type(base.__name__, (_Corrected, base), {"forward": forward})


def _blank_layer(base: type) -> Any:
    return object.__new__(_corrected_class(base))


def set_corrections(layer: nn.Module, corrections: Corrections) -> None:
    """In place of those of any earlier load."""
    if not corrections and not isinstance(layer, _Corrected):
        return
    for name in correction_tensors(layer):
        delattr(layer, name)
    buffers = {}
    if corrections.smoothing is not None:
        buffers[SMOOTHING] = corrections.smoothing
    if corrections.low_rank is not None:
        buffers |= dict(zip(LOW_RANK_KEYS, corrections.low_rank, strict=True))
    for name, tensor in buffers.items():
        layer.register_buffer(name, tensor, persistent=False)
    vars(layer)[_INSTALLED] = tuple(buffers)
    if not isinstance(layer, _Corrected):
        base: type = type(layer)
        layer.__class__ = _corrected_class(base)
    _track_calls(layer)
