"""For code that computes with a layer's `weight` and not with the layer, and so would lose its LoRAs and corrections.

While a model runs, `layer.weight` is a stand-in for the parameter. It moves as the parameter does, and whatever
computes with it gets the layer's whole weight as floats. Only code that takes the raw codes out of it cannot be helped:
that is noticed, and stops the run.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...loaders.errors import list_briefly
from ...ops.tensor.writes import GuardedTensor
from ..layer import PackedLayer
from . import internals

aten = torch.ops.aten

_MOVES = (aten.to, aten._to_copy, aten.empty_like, aten.detach, aten.alias, aten.clone, aten.contiguous)
_QUESTIONS = (aten.is_contiguous, aten.is_pinned, aten.record_stream)


@dataclass
class WeightUse:
    """One layer's record, for one call of its model."""

    host_reads_codes: bool  # Just to move them.
    codes_used: bool = False  # Without what the layer adds to them.
    has_run: bool = False


class _StandIn(GuardedTensor):
    layer: Watched
    stored: Any

    @classmethod
    def of(cls, layer: Watched, stored: QuantizedTensor) -> _StandIn:
        stand_in = cls(stored)
        stand_in.layer, stand_in.stored = layer, stored
        return stand_in

    def note_use(self) -> None:
        use = self.layer.weight_use
        if use is not None and not use.host_reads_codes:
            use.codes_used = True

    @property
    def _qdata(self) -> torch.Tensor:  # Fused kernels take the codes straight from here, and so does dynamic VRAM.
        self.note_use()
        return self.stored._qdata

    @_qdata.setter
    def _qdata(self, codes: torch.Tensor) -> None:
        pass  # They are `stored`'s.

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.stored.data = _stored(value)

    def _copy_with(self, *args: Any, **kwargs: Any) -> _StandIn:
        return self.of(self.layer, self.stored._copy_with(*args, **kwargs))

    def dequantize(self) -> torch.Tensor:
        self.layer.multiplied_by_hand = True
        values = self.layer.whole_weight(self.stored, self.dtype)
        vars(values)["is_whole_weight"] = True
        return values

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first, op = kwargs or {}, args[0], func.overloadpacket
        if isinstance(first, cls) and op in (*_MOVES, *_QUESTIONS):
            result = func(*tree_map_only(cls, _stored, args), **kwargs)
            if isinstance(result, QuantizedTensor):
                return cls.of(first.layer, result)
            if op in _QUESTIONS:
                return result
        elif func._schema.is_mutable and isinstance(kwargs.get("out", first), QuantizedTensor):
            if not isinstance(first, cls):  # A copy into a buffer that knows nothing of the layer.
                for operand in tree_leaves(args):
                    if isinstance(operand, cls):
                        operand.note_use()
            args, kwargs = tree_map_only(cls, _stored, (args, kwargs))
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)


def _stored(tensor: Any) -> Any:
    return tensor.stored if isinstance(tensor, _StandIn) else tensor


def is_whole_weight(values: torch.Tensor) -> bool:
    """Whether these are the floats that a stand-in gave, which lack nothing."""
    return "is_whole_weight" in vars(values)


class Watched(PackedLayer):
    """A mixin for a layer that reads its own weight from `_parameters`, or through `fetch_unwatched`."""

    _parameters: dict[str, Any]
    weight_use: WeightUse | None = None
    is_fetching = False

    @property
    def weight(self) -> Any:
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        weight = self._parameters["weight"]
        if self.is_fetching or not isinstance(weight, QuantizedTensor):
            return weight
        if not torch.compiler.is_compiling():
            return weight if self.weight_use is None else _StandIn.of(self, weight)
        # A stand-in cannot be traced. The compiler drops these floats if only their shape or dtype is used.
        if self.is_more_than_its_weight and not internals.is_streamed(self):  # Dynamic VRAM needs the codes.
            return self.whole_weight(weight, weight.dtype)
        return weight

    def register_parameter(self, name: str, param: Any) -> None:
        """Offloading code may assign the stand-in that it has moved."""
        if isinstance(param, _StandIn):
            param = GuardedTensor(param.stored, requires_grad=False)
        super().register_parameter(name, param)  # type: ignore[misc]

    def fetch_unwatched(self, input: torch.Tensor, dtype: torch.dtype) -> tuple[Any, Any, Any]:
        """`internals.fetch_weights`, with no stand-in. The host's fetch may break out of a compiled graph."""
        if not torch.compiler.is_compiling() and self.weight_use is not None:
            self.weight_use.has_run = True
        self.is_fetching = True
        try:
            return internals.fetch_weights(self, input, dtype)
        finally:
            self.is_fetching = False


def _call_watched(layers: dict[str, Watched], call: Callable[[], Any]) -> Any:
    """A hook would not do: torch runs none after ComfyUI's Cancel, and the stand-ins would then reach its merges."""
    begun = {
        name: layer for name, layer in layers.items() if layer.weight_use is None and layer.is_more_than_its_weight
    }
    for layer in begun.values():
        vars(layer)["weight_use"] = WeightUse(internals.is_streamed(layer))
    try:
        output = call()
    finally:
        uses = {name: vars(layer).pop("weight_use", None) for name, layer in begun.items()}
    used = [name for name, each in uses.items() if each and each.codes_used and not each.has_run]
    if bypassed := [name for name in used if begun[name].is_more_than_its_weight]:  # Its LoRAs may have gone since.
        raise RuntimeError(
            f"The model or another node used the stored weights of {list_briefly(bypassed)} directly, without "
            "their LoRAs or the file's corrections, so the result would be wrong. Remove nodes that speed up or "
            "patch the model, set lora_mode to merge, or update quantloader."
        )
    return output


@cache
def _watching_class(base: Any) -> type:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return base.__call__(self, *args, **kwargs)
        return _call_watched(self.watched_layers, partial(base.__call__, self, *args, **kwargs))

    return type(base.__name__, (base,), {"__call__": __call__, "__module__": base.__module__, "watched_layers": {}})


def _list_layers(model: torch.nn.Module) -> None:
    """For each part outside the blocks. A part such as a vision tower is also called on its own."""
    for part in model.children():
        layers = {name: layer for name, layer in part.named_modules() if isinstance(layer, Watched)}
        if layers and not isinstance(part, (Watched, torch.nn.ModuleList, torch.nn.Sequential)):
            vars(part)["watched_layers"] = layers
            _list_layers(part)


def watch(model: torch.nn.Module) -> None:
    """From now on, each call of a part of `model` gives its `Watched` layers their stand-ins."""
    _list_layers(model)
    keep_watching(model)


def keep_watching(model: torch.nn.Module) -> None:
    """Other packs give parts a class of their own."""
    for part in model.modules():
        built: type = type(part)
        if "watched_layers" in vars(part) and not hasattr(built, "watched_layers"):
            part.__class__ = _watching_class(built)
