"""The net under hosts that change: notices code that computes with a layer's `weight` and not with the layer.

Such code loses the layer's LoRAs, its smoothing and its low-rank term. While a model runs, `layer.weight` is therefore
a twin of the parameter that notes any use of its values. Asking for a shape, a dtype or a device is no use.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch.utils._pytree import tree_leaves

from ..loaders.checkpoint import Notice
from ..loaders.errors import list_briefly
from . import model_reports


class Sighting:
    """One layer's record, for one call of its model."""

    def __init__(self, host_reads_codes: bool) -> None:
        self.host_reads_codes = host_reads_codes
        self.used = False


class _WatchedWeight(QuantizedTensor):
    sighting: Sighting

    @property
    def _qdata(self) -> torch.Tensor:  # Fused kernels take the codes straight from here.
        if not self.sighting.host_reads_codes:
            self.sighting.used = True
        return self._codes

    @_qdata.setter
    def _qdata(self, codes: torch.Tensor) -> None:
        self._codes = codes

    def dequantize(self) -> torch.Tensor:
        self.sighting.used = True
        return super().dequantize()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func is torch.ops.aten.copy_.default
        for operand in tree_leaves(args):
            if isinstance(operand, cls) and not (is_copy and operand.sighting.host_reads_codes):
                operand.sighting.used = True
        return super().__torch_dispatch__(func, types, args, kwargs)


class Watched:
    """A mixin for a `PackedLayer`, which reads its own weight from `_parameters` or after `stop_watching`."""

    _parameters: dict[str, Any]
    is_more_than_its_weight: bool
    sighting: Sighting | None = None

    @property
    def weight(self) -> Any:
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        weight = self._parameters["weight"]
        if torch.compiler.is_compiling() or self.sighting is None or not isinstance(weight, QuantizedTensor):
            return weight
        twin = _WatchedWeight(weight._qdata, weight._layout_cls, weight._params)
        twin.sighting = self.sighting
        return twin

    @property
    def host_reads_codes(self) -> bool:
        """Whether the host takes the codes from `weight` just to move them."""
        return False

    def stop_watching(self) -> None:
        """Until the model's next call: the layer has run whole, or the host is moving it.

        Compiled code does this too, since the host's fetch of the weight may break out of the graph.
        """
        self.sighting = None


class _Watch:
    def __init__(self, model: torch.nn.Module, on_bypass: Callable[[list[str]], None] | None) -> None:
        self.layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Watched)}
        self.on_bypass = on_bypass

    def begin(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for layer in self.layers.values():
            if layer.is_more_than_its_weight:
                vars(layer)["sighting"] = Sighting(layer.host_reads_codes)

    def end(self, model: torch.nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        sightings = {name: vars(layer).pop("sighting", None) for name, layer in self.layers.items()}
        if bypassed := [name for name, sighting in sightings.items() if sighting is not None and sighting.used]:
            message = (
                f"The model or another node used the stored weights of {list_briefly(bypassed)} directly, without "
                "their LoRAs or the file's corrections. The result lacks them."
            )
            remedy = "Remove nodes that speed up or patch the model, update quantloader, or use a 16-bit checkpoint."
            model_reports.warn(model, Notice(message, remedy), once=True)
            if self.on_bypass is not None:
                self.on_bypass(bypassed)


def watch(model: torch.nn.Module, on_bypass: Callable[[list[str]], None] | None = None) -> None:
    """From now on, a call of `model` that bypasses one of its `Watched` layers warns in the log and in the report."""
    watcher = _Watch(model, on_bypass)
    if watcher.layers:
        model.register_forward_pre_hook(watcher.begin)
        model.register_forward_hook(watcher.end, always_call=True)
