"""What a file keeps beside a layer's weight: AWQ's smoothing, and SVDQuant's low-rank term."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.hooks import RemovableHandle

from ...loaders.save import LOW_RANK_KEYS
from ..bypass import Watched
from ..layer import float_weight

SMOOTHING = "pre_quant_scale"
_INSTALLED = "_quantloader_corrections"


@dataclass(frozen=True)
class Corrections:
    """The layer's whole weight is `(weight + up @ down) * smoothing`, as in a file."""

    smoothing: torch.Tensor | None = None
    low_rank: tuple[torch.Tensor, torch.Tensor] | None = None  # (down, up)

    def __bool__(self) -> bool:
        return self.smoothing is not None or self.low_rank is not None

    def to(self, device: torch.device, dtype: torch.dtype) -> Corrections:
        smoothing = None if self.smoothing is None else self.smoothing.to(device, copy=True)
        if self.low_rank is None:
            return Corrections(smoothing)
        down, up = self.low_rank
        return Corrections(smoothing, (down.to(device, dtype, copy=True), up.to(device, dtype, copy=True)))

    def applied_to(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        values = float_weight(weight, None, dtype)
        if self.low_rank is not None:
            down, up = self.low_rank
            values = values + (up @ down).to(values)
        return float_weight(values, self.smoothing, dtype)


def _input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    return args[0] if args else kwargs["input"]


def _smooth_input(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = _input_of(args, kwargs)
    smoothed = x * layer.pre_quant_scale.to(x)
    return ((smoothed, *args[1:]), kwargs) if args else (args, kwargs | {"input": smoothed})


def _add_low_rank(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: torch.Tensor) -> torch.Tensor:
    x = _input_of(args, kwargs).to(y.device)
    return y + F.linear(F.linear(x, layer.svdquant_lora_a.to(x)), layer.svdquant_lora_b.to(x))


class _Corrected(Watched):
    """Its corrections apply only if it is called. Any other use of its weight is a bypass."""

    @property
    def is_more_than_its_weight(self) -> bool:  # type: ignore[override]
        return _INSTALLED in vars(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        sighting = vars(self).pop("sighting", None)
        try:
            return call(*args, **kwargs)
        finally:
            vars(self)["sighting"] = sighting

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Offloading wraps this method, so only in here have the corrections surely arrived on the device."""
        hooks, names = getattr(self, _INSTALLED, ((), ()))
        if SMOOTHING in names and not hooks:
            args, kwargs = _smooth_input(self, args, kwargs)
        y = super().forward(*args, **kwargs)  # type: ignore[misc]
        if LOW_RANK_KEYS[0] in names and not hooks:
            y = _add_low_rank(self, args, kwargs, y)
        return y

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time by its name."""
        return _blank_layer, (type(self).__bases__[-1],), self.__getstate__()


@cache
def _corrected_class(base: type) -> type:
    return type(base.__name__, (_Corrected, base), {})


def _blank_layer(base: type) -> Any:
    return object.__new__(_corrected_class(base))


def correction_tensors(layer: nn.Module) -> dict[str, torch.Tensor]:
    """Those that `set_corrections` gave the layer, under the names that a file has for them."""
    _, names = vars(layer).get(_INSTALLED, ((), ()))
    return {name: getattr(layer, name) for name in names}


def _add_hooks(layer: nn.Module, corrections: Corrections) -> list[RemovableHandle]:
    """For a layer whose `forward` was replaced before the load, by code that may never call `_Corrected`'s."""
    hooks = []
    if corrections.smoothing is not None:
        hooks.append(layer.register_forward_pre_hook(_smooth_input, with_kwargs=True))
    if corrections.low_rank is not None:  # This hook sees the input after the first.
        hooks.append(layer.register_forward_hook(_add_low_rank, with_kwargs=True, prepend=True))
    return hooks


def set_corrections(layer: nn.Module, corrections: Corrections) -> None:
    """As unsaved buffers, in place of those of any earlier load."""
    hooks, buffers = vars(layer).pop(_INSTALLED, ((), ()))
    for hook in hooks:
        hook.remove()
    for name in buffers:
        delattr(layer, name)
    if not corrections:
        return
    buffers = {}
    if corrections.smoothing is not None:
        buffers[SMOOTHING] = corrections.smoothing
    if corrections.low_rank is not None:
        buffers |= dict(zip(LOW_RANK_KEYS, corrections.low_rank, strict=True))
    hooks = _add_hooks(layer, corrections) if "forward" in vars(layer) else []
    for name, tensor in buffers.items():
        layer.register_buffer(name, tensor, persistent=False)
    vars(layer)[_INSTALLED] = hooks, list(buffers)
    if not isinstance(layer, _Corrected):
        base: type = type(layer)
        layer.__class__ = _corrected_class(base)
