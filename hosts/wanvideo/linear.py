"""The linear layer that takes the place of every plain one in the wrapper's model, quantized or not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...ops.tensor.layout import as_parameter, is_packed
from ...ops.tensor.writes import LazyFloats
from ..layer import PackedLayer
from .internals.model import is_offloading


class WanLinear(PackedLayer, torch.nn.Linear):
    is_in_pass = False

    def __init__(
        self, source: torch.Tensor, has_bias: bool, pre_quant_scale: torch.Tensor | None, step: torch.Tensor
    ) -> None:
        super().__init__(source.shape[1], source.shape[0], has_bias, device="meta")
        self.requires_grad_(False)
        self.pre_quant_scale = pre_quant_scale
        self.step = step
        self._set_source(source)
        self._parameters["weight"] = torch.nn.Parameter(source, requires_grad=False)

    def _set_source(self, source: torch.Tensor) -> None:
        """The one place where the weight gets other values. Moves and casts keep what kernels know of it."""
        # In a list, or nn.Module would register it as a second parameter.
        self._source = [as_parameter(source) if isinstance(source, QuantizedTensor) else source]
        self._needs_cast = not is_packed(source)  # Our kernels follow the input's dtype.
        self.forget_weight()

    @property
    def source(self) -> torch.Tensor:
        """The weight where it was loaded, usually still mapped from the file. `own_weight` is where it runs."""
        return self._source[0]

    @property
    def own_weight(self) -> Any:
        return self._parameters["weight"]

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """During a pass it has the LoRAs and the file's corrections in it, for packs that multiply by it themselves."""
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        if not self.is_in_pass or not self.is_more_than_its_weight:
            return self.own_weight
        if torch.compiler.is_compiling():  # The compiler drops this if only its dtype is used.
            return self.whole_weight(self.own_weight, self.own_weight.dtype, self.step)

        def compute() -> torch.Tensor:
            self.multiplied_by_hand = True
            return self.whole_weight(self.own_weight, self.own_weight.dtype, self.step)

        return LazyFloats(self.own_weight, compute)

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.own_weight, self.bias
        # Two calls, since kitchen's own layouts dequantize when given a device and a dtype at once.
        if weight.device != x.device:
            weight = weight.to(x.device)
        if self._needs_cast and weight.dtype != x.dtype:
            weight = weight.to(x.dtype)
        return self.run(x, weight, None if bias is None else bias.to(x), self.step)

    def switch_to(self, source: QuantizedTensor) -> QuantizedTensor:
        """Returns what the wrapper should assign next: `source`, or the copy of it that is on the GPU already."""
        if source is not self.source:
            self._set_source(source)
            return source
        return source if self.own_weight.is_meta else self.own_weight

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """Reached by `layer.weight = ...`, which is `force_offload` or another node pack."""
        super().register_parameter(name, param)
        if name != "weight" or param is None:
            return
        if is_offloading(param):
            self.free_lora()
        else:
            self._set_source(param)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> WanLinear:
        """Moves a quantized weight by replacing it. Torch would swap it in place, and with it the file's own tensor."""
        weight, source = self.own_weight, self.source
        if not isinstance(weight, QuantizedTensor):
            return super()._apply(fn, recurse)
        target = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
        # Block swap: the weight never changes, so there is nothing to copy back from the GPU.
        going_home = target.device == source.device != weight.device
        moved = as_parameter(source.to(target.dtype) if going_home else fn(weight))
        self._parameters["weight"] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = moved

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # LoRA nodes call `state_dict` for its keys, and detaching a quantized weight copies its scales.
        super()._save_to_state_dict(destination, prefix, True)
