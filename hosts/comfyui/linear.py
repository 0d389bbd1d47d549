"""What a linear layer of a native model turns into when its weight arrives quantized."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.checkpoint import Notice
from ...loaders.options import Options
from ...ops.kernels.call import activate
from ...ops.lora.side_branch import SideBranch
from ...ops.tensor.traceable import dequantized
from .. import model_reports
from ..bypass import Watched
from . import internals
from .adapters import Patch
from .patches import patched
from .storage import QuantizedModule, quantized_modules

# A model's mark of its loaded patches while our patcher has it loaded. Any other patcher replaces it.
LOADED_BY_US = "quantloader"

_EXACT_GENERATION = Notice(
    "This text encoder is writing text with matmul=exact, which is much slower than ComfyUI's own loader is at that.",
    "Set matmul to auto on its loader to write text with the fast kernels.",
)


class _WholeWeight:
    """A weight function. It gives host code that fetches the weight and multiplies by hand all that the layer adds."""

    def __init__(self, layer: QuantizedLinear, key: str, patches: Sequence[Patch]) -> None:
        self.layer, self.key, self.patches = weakref.ref(layer), key, patches

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        layer = self.layer()
        if layer is None:
            return weight
        layer.stop_watching()
        if not torch.compiler.is_compiling() and not layer.host_functions():
            layer.multiplied_by_hand = True
        values = layer.values(weight, weight.dtype)
        return patched(self.key, self.patches, values) if self.patches else values


class QuantizedLinear(Watched, QuantizedModule):
    """The part that our layouts and kitchen's have in common."""

    options: Options
    loaded_in: weakref.ref[torch.nn.Module] | None = None  # The model, once our patcher has loaded it.
    activation_dtype: torch.dtype | None = None  # The model's, as of that load.
    multiplied_by_hand = False
    _has_whole_weight = False

    @property
    def host_reads_codes(self) -> bool:
        return internals.is_streamed(self)

    @property
    def has_patches(self) -> bool:
        return bool(self.lora_note) and (self.stack is not None or self.rewrite is not None)

    @property
    def needs_forward(self) -> bool:
        """Whether a fused path of the host, which skips `forward`, would lose something."""
        return True

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        comfy.ops.run_every_op()
        if not torch.compiler.is_compiling() and self.loaded_in is not None and self.has_patches:
            _drop_loras_if_taken_over(self.loaded_in())
        if self.pre_quant_scale is not None and self.host_functions():
            return self._forward_with_whole_weight(input)
        weight, bias, stream = self._fetch(input)
        try:
            return self.run(input, self._for_input(weight, input.dtype), bias)
        finally:
            internals.release_weights(self, weight, bias, stream)

    def _forward_with_whole_weight(self, input: torch.Tensor) -> torch.Tensor:
        """What other nodes' weight functions add must not be multiplied by the smoothing."""
        self.stop_watching()
        weight, bias, stream = internals.fetch_weights(self, input, input.dtype)
        try:
            return F.linear(input, weight.to(input.dtype), bias)
        finally:
            internals.release_weights(self, weight, bias, stream)

    def _fetch(self, input: torch.Tensor) -> tuple[Any, Any, Any]:
        if not self._has_whole_weight:
            return internals.fetch_weights(self, input, input.dtype)
        self.stop_watching()
        functions = internals.weight_functions(self)  # Our own fetch wants the weight as it is stored.
        internals.set_weight_functions(self, self.host_functions())
        try:
            return internals.fetch_weights(self, input, input.dtype)
        finally:
            internals.set_weight_functions(self, functions)

    def _for_input(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return weight if isinstance(weight, QuantizedTensor) else weight.to(dtype)

    def host_functions(self) -> list[internals.WeightFunction]:
        return [each for each in internals.weight_functions(self) if not isinstance(each, _WholeWeight)]

    def guard_weight(self, key: str = "", patches: Sequence[Patch] = ()) -> None:
        """Readies the layer for host code that goes round `forward`. `patches` are those that run beside it."""
        self.forget_weight()
        self._has_whole_weight = self.is_more_than_its_weight
        self.multiplied_by_hand = self.multiplied_by_hand and (self._has_whole_weight or bool(self.lora_note))
        whole = [_WholeWeight(self, key, patches)] if self._has_whole_weight else []
        internals.set_weight_functions(self, [*whole, *self.host_functions()])
        internals.force_forward(self, "layer", self.needs_forward)

    def drop_patches(self) -> None:
        self.free_lora()
        self.guard_weight()

    def can_use_quantized_matmul(self, *args: Any, **kwargs: Any) -> bool:
        """Newer hosts ask this to turn kernels on while a text encoder writes text. Our `matmul` option decides."""
        model = None if self.loaded_in is None else self.loaded_in()
        if self.options.matmul == "exact" and model is not None:
            model_reports.warn(model, _EXACT_GENERATION, once=True)
        return False


class KitchenLinear(QuantizedLinear):
    """A layer in one of ComfyUI's own formats, such as INT8. With nothing to add, it runs as the stock one does."""

    kept_exact_because = ""  # Why we keep it off its kernel, if we do.

    @property
    def exact_because(self) -> str:
        """For the report: why its activations stay unquantized, if they do."""
        if self.activation_dtype is not None and self._host_unpacks_for(self.activation_dtype):
            return self.kept_exact_because or "ComfyUI unpacks it to compute in another precision"
        return self.kept_exact_because

    def _host_unpacks_for(self, dtype: torch.dtype) -> bool:
        return dtype != self.weight.dtype and internals.has_forced_dtype(self)

    @property
    def needs_forward(self) -> bool:
        return bool(self.kept_exact_because) or self.is_more_than_its_weight

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.needs_forward:
            return super().forward(input)
        return super(QuantizedLinear, self).forward(input, *args, **kwargs)  # type: ignore[misc]

    def _for_input(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        as_floats = self.kept_exact_because or self._host_unpacks_for(dtype)
        if weight.dtype != dtype:
            weight = weight.to(dtype)
        return dequantized(weight) if as_floats else weight

    def multiply(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        smoothing: torch.Tensor | None,
        branch: SideBranch | None,
        input_act: str | None,
    ) -> torch.Tensor:
        if not isinstance(weight, QuantizedTensor) or not internals.quantizes_input(self) or x.requires_grad:
            return super().multiply(x, weight, bias, smoothing, branch, input_act)
        x = activate(x, input_act)
        inputs = x if smoothing is None else x * smoothing.to(x.device, x.dtype)
        scale = getattr(self, "input_scale", None)
        quantized = QuantizedTensor.from_float(
            inputs.reshape(-1, x.shape[-1]), weight._layout_cls, scale=None if scale is None else scale.to(x.device)
        )
        y = F.linear(quantized, weight, bias).reshape(*x.shape[:-1], -1)
        return y if branch is None else branch.add_to(y, x)


def packed_layers(model: torch.nn.Module) -> dict[str, QuantizedLinear]:
    return quantized_modules(model, QuantizedLinear)


def _drop_loras_if_taken_over(model: Any) -> None:
    """A patcher that another pack built knows nothing of side branches, and applies its own patches."""
    if model is None or internals.loaded_patches(model) == LOADED_BY_US:
        return
    logging.warning("quantloader: Another pack's patcher has taken over the model. It will merge any LoRAs, with loss.")
    for layer in packed_layers(model).values():
        layer.drop_patches()
        layer.lora_note, layer.left_kernel = "", False
