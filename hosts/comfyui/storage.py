"""How ComfyUI moves, patches and saves a module whose weight is quantized."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.save import LOW_RANK_KEYS, layer_tensors
from ...ops.tensor.layout import as_parameter, is_packed, unwrap
from ...ops.tensor.merging import merged_tensor
from ..layer import PackedLayer


def parameter(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter that suits the current side of `inference_mode`. Unload Models runs outside it, prompts inside."""
    if isinstance(tensor, QuantizedTensor):
        return as_parameter(tensor._copy_with(clone_params=False))
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        # Training cannot use an inference tensor. This is an ordinary one over the same memory.
        storage = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*storage)
    return torch.nn.Parameter(tensor, requires_grad=False)


class MovesParameters:
    _parameters: dict[str, Any]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # Stock detaches every parameter here, which copies the scales, and crashes after Unload Models.
        for name, old in list(self._parameters.items()):
            if old is None:
                continue
            moved = fn(old)
            if moved is not old or (old.is_inference() and not torch.is_inference_mode_enabled()):
                self._parameters[name] = parameter(moved)
        return self


class QuantizedModule(PackedLayer):
    """A mixin for a linear layer or an embedding, with a weight in our layouts or in kitchen's."""

    weight: Any
    bias: Any
    built_shape: tuple[int, int]  # A control LoRA can widen the weight.
    is_being_sized = False

    def stored_as(
        self, prefix: str, weight: torch.Tensor, low_rank: tuple[torch.Tensor, torch.Tensor] | None = None
    ) -> dict[str, torch.Tensor]:
        """The tensors that a file holds for this module, but for its bias, with this weight and low-rank term."""
        if not isinstance(weight, QuantizedTensor):
            return {f"{prefix}weight": weight}
        if is_packed(weight):
            if low_rank is None and self.low_rank is not None:
                up, down = self.low_rank.form.tensors
                low_rank = down, up
            return layer_tensors(prefix, unwrap(weight), self.pre_quant_scale, low_rank)
        stock: dict[str, torch.Tensor] = super().state_dict(prefix=prefix)  # type: ignore[misc]
        stock.pop(f"{prefix}bias", None)
        return stock | weight.state_dict(f"{prefix}weight")

    def state_dict(self, *args: Any, destination: Any = None, prefix: str = "", **kwargs: Any) -> Any:
        """ComfyUI also adds these up for the layer's size."""
        state = {} if destination is None else destination
        state.update(self.stored_as(prefix, self.weight))
        if self.is_being_sized:
            for key in LOW_RANK_KEYS:
                state.pop(prefix + key, None)
        if self.bias is not None:
            state[f"{prefix}bias"] = self.bias
        return state

    def requantized(self, values: torch.Tensor, like: QuantizedTensor) -> QuantizedTensor:
        return merged_tensor(self.without_low_rank(values), like, self.pre_quant_scale)

    def convert_weight(self, weight: torch.Tensor, **_: Any) -> torch.Tensor:
        """ComfyUI's first step in merging a patch into this layer, or this layer into another model."""
        return self.values(weight, weight.dtype)

    def set_weight(
        self, weight: torch.Tensor, inplace_update: bool = False, return_weight: bool = False, **_: Any
    ) -> Any:
        moved = self.weight.to(weight.device)
        if weight.shape != self.built_shape:
            moved = weight.to(moved.dtype)
        # Dynamic VRAM moves small layers by converting and setting them, with no patch between.
        elif not torch.equal(weight, self.values(moved, weight.dtype)):
            moved = self.requantized(weight, moved)
        if return_weight:
            return moved
        self.weight = parameter(moved)
        self.forget_weight()
        return None

    def rewrap(self) -> None:
        """ComfyUI's `nn.Parameter(weight)` raises for a weight that was made outside `inference_mode`."""
        if self.weight.is_inference() != torch.is_inference_mode_enabled():
            self.weight = parameter(self.weight)


@contextmanager
def being_sized(modules: Iterable[QuantizedModule]) -> Iterator[None]:
    """Leaves low-rank terms out of the sizes that ComfyUI finds. They go to the card as LoRAs do, and count as such."""
    with_terms = [module for module in modules if module.low_rank is not None]
    for module in with_terms:
        module.is_being_sized = True
    try:
        yield
    finally:
        for module in with_terms:
            module.is_being_sized = False


def quantized_modules(model: torch.nn.Module, kind: type = QuantizedModule) -> dict[str, Any]:
    """By the key that patches use. Compiling a block adds `_orig_mod` to its layers' names."""
    return {
        f"{name}.weight".replace("_orig_mod.", ""): module
        for name, module in model.named_modules()
        if isinstance(module, kind)
    }
