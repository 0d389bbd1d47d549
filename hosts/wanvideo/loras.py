"""Brings one clone's LoRAs to the model that all clones share, a tensor at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ..comfyui.adapters import Patch, has_effect, is_tagged, kind
from ..comfyui.patches import attach, is_plain_lora, patched
from .internals.model import follows_file_dtype
from .linear import WanLinear


def _at_step(patches: Sequence[Patch], step: int) -> list[Patch]:
    """A schedule's last strength holds for all later steps."""
    return [(s[min(step, len(s) - 1)] if isinstance(s, list) else s, *rest) for s, *rest in patches]


def _is_scheduled(patches: Sequence[Patch]) -> bool:
    return any(isinstance(patch[0], list) and len(set(patch[0])) > 1 for patch in patches)


def _are_same(first: Sequence[Patch], second: Sequence[Patch]) -> bool:
    return len(first) == len(second) and all(a[0] == b[0] and a[1] is b[1] for a, b in zip(first, second, strict=True))


def _strengths_differ(patches: Sequence[Patch], one_step: int, other_step: int) -> bool:
    return not _are_same(_at_step(patches, one_step), _at_step(patches, other_step))


def _has_dora(patches: Sequence[Patch]) -> bool:
    return any(kind(patch) == "DoRA" for patch in patches)


def fits_tensor(patch: Patch, shape: torch.Size) -> bool:
    """False for a diff, or a convolution's LoRA, of another shape. ComfyUI would only log a line for it."""
    value, offset = patch[1], patch[3]
    if offset is not None:
        return True
    if is_tagged(patch, "diff") and len(value[1]) == 1:
        return bool(value[1][0].shape == shape)
    if len(shape) > 2 and getattr(value, "name", "") == "lora":
        up, down, _, mid, *_ = value.weights
        return mid is not None or len(up) * down[0].numel() == shape.numel()
    return True


@dataclass(frozen=True)
class _Patched:
    patches: Sequence[Patch]
    tensor: torch.Tensor


class Loras:
    """Patches run beside a quantized layer, and plain LoRAs beside any. The rest go into a copy of their tensor."""

    def __init__(self, device: torch.device, dtype: torch.dtype, merge: bool) -> None:
        self.device, self.dtype, self.merge = device, dtype, merge
        self.step = torch.zeros((), dtype=torch.long, device=device)
        self.folded_keys: set[str] = set()
        self._step_now = 0
        self._scheduled_layers: dict[str, tuple[WanLinear, Sequence[Patch]]] = {}
        self._scheduled_tensors: dict[str, _Patched] = {}  # Each holds the unpatched tensor.
        self._merged: dict[str, _Patched] = {}  # Each holds the result, so that queueing again re-quantizes nothing.

    def for_tensor(self, key: str, source: torch.Tensor, patches: Sequence[Patch]) -> torch.Tensor:
        """An unquantized tensor with its patches in it."""
        self._scheduled_tensors.pop(key, None)
        self.folded_keys.discard(key)
        if not any(map(has_effect, patches)):
            return source
        self.folded_keys.add(key)
        if _is_scheduled(patches):
            self._scheduled_tensors[key] = _Patched(patches, source)
        folded = self._fold(key, source, patches)
        keeps_file_dtype = follows_file_dtype(key) and source.dtype != torch.float32
        return folded.to(self.dtype) if keeps_file_dtype else folded

    def for_layer(self, key: str, layer: WanLinear, source: torch.Tensor, patches: Sequence[Patch]) -> torch.Tensor:
        """Sets up the layer's patches, and returns the weight that goes with them."""
        all_plain = all([is_plain_lora(key, patch, layer.shape) for patch in patches])  # A list, so each is checked.
        merging = self.merge and any(map(has_effect, patches)) and not _is_scheduled(patches)
        quantized = isinstance(source, QuantizedTensor)
        beside = patches if not merging and (quantized or all_plain) else []

        self._attach(key, layer, source, beside)
        self._scheduled_layers.pop(key, None)
        if _is_scheduled(beside):
            self._scheduled_layers[key] = layer, beside
        if not quantized:
            return self.for_tensor(key, source, [] if beside else patches)
        if not merging:
            self._merged.pop(key, None)
            return source
        layer.lora_note = "merged and re-quantized"
        if key not in self._merged or not _are_same(self._merged[key].patches, patches):
            self._merged[key] = _Patched(patches, self._requantize(key, layer, source, patches))
        return self._merged[key].tensor

    def go_to_step(self, transformer: torch.nn.Module, step: int) -> None:
        """Gives scheduled LoRAs their strengths for this step."""
        before, self._step_now = self._step_now, step
        if before == step:
            return
        self.step.fill_(step)
        for key, (layer, patches) in self._scheduled_layers.items():
            layer.go_to_step(step)
            if _has_dora(patches) and _strengths_differ(patches, before, step):
                self._attach(key, layer, layer.own_weight, patches)
        for key, entry in self._scheduled_tensors.items():
            if _strengths_differ(entry.patches, before, step):
                parameter = transformer.get_parameter(key)
                # New memory, by which block swap knows that its pinned copy is out of date.
                parameter.data = self._fold(key, entry.tensor, entry.patches).to(parameter)

    def _attach(self, key: str, layer: WanLinear, weight: torch.Tensor, patches: Sequence[Patch]) -> None:
        """A DoRA's gains depend on every strength on its layer, so they are worked out for one step at a time."""
        now = _at_step(patches, self._step_now) if _has_dora(patches) else patches
        attach(layer, key, now, layer.shape, self.device, self.dtype, weight)
        layer.go_to_step(self._step_now)

    def _fold(self, key: str, source: torch.Tensor, patches: Sequence[Patch]) -> torch.Tensor:
        return patched(key, _at_step(patches, self._step_now), source.to(self.device, torch.float32, copy=True))

    def _requantize(self, key: str, layer: WanLinear, source: Any, patches: Sequence[Patch]) -> torch.Tensor:
        weight = source.to(self.device)
        values = patched(key, _at_step(patches, 0), layer.values(weight, torch.float32))
        return layer.requantize(values, weight).to(source.device)
