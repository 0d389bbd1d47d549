"""Keeps pinned copies of the swapped weights, within ComfyUI's limit and the free RAM."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from dataclasses import dataclass

import psutil
import torch

from ...ops.transfers import CopyStream, PinnedWeight, PinningFailed, parts_of
from ..comfyui.devices import pinnable_bytes

# Pinned memory cannot be paged out, so leave enough for the text encoder, the VAE and the frames.
_SPARE_BYTES = 4 * 2**30
_SPARE_SHARE = 0.2


def _spare_ram() -> float:
    memory = psutil.virtual_memory()
    return memory.available - max(_SPARE_BYTES, _SPARE_SHARE * memory.total)


def _identity(weight: torch.Tensor) -> tuple[object, ...]:
    return parts_of(weight)[0].data_ptr(), weight.shape, weight.dtype


@dataclass(frozen=True)
class _Pin:
    pinned: PinnedWeight
    identity: tuple[object, ...]
    storage: weakref.ref[torch.UntypedStorage]  # Once this is gone, another weight may get the same address.

    def holds(self, weight: torch.Tensor) -> bool:
        return self.storage() is not None and self.identity == _identity(weight)


class Pins:
    """They outlive `force_offload`, since pinning again would cost a short run more than it gains."""

    def __init__(self, stream: CopyStream) -> None:
        self._stream = stream
        self._by_layer: dict[torch.nn.Module, _Pin] = {}
        self.refusal = ""  # Why no more is being pinned. Clear it to try again.

    def keep_only(self, layers: Collection[torch.nn.Module]) -> None:
        self._by_layer = {layer: self._by_layer[layer] for layer in layers if layer in self._by_layer}

    def find(self, layer: torch.nn.Module, weight: torch.Tensor) -> torch.Tensor | None:
        pin = self._by_layer.get(layer)
        return pin.pinned.weight if pin is not None and pin.holds(weight) else None

    def add(self, layer: torch.nn.Module, weight: torch.Tensor) -> torch.Tensor:
        """The pinned copy, or `weight` itself if there can be none."""
        self._by_layer.pop(layer, None)
        limit = pinnable_bytes()
        if limit is None or self.refusal:
            return weight
        try:
            size = PinnedWeight.size_for(weight)
            if PinnedWeight.total_bytes() + size > limit:
                raise PinningFailed("ComfyUI's limit for pinned memory is reached")
            if size > _spare_ram():
                raise PinningFailed("too little RAM is free")
            pinned = PinnedWeight(weight, self._stream)
        except PinningFailed as failure:
            self.refusal = str(failure)
            return weight
        self._by_layer[layer] = _Pin(pinned, _identity(weight), weakref.ref(parts_of(weight)[0].untyped_storage()))
        return pinned.weight
