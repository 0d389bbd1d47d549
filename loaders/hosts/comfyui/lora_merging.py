"""LoRAs for the Convert node, matched and computed by ComfyUI itself, so that it takes whatever Load LoRA takes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.utils
import torch

from ...errors import CheckpointError
from ...files.checkpoint import Checkpoint
from ...files.shards import MODEL_SUFFIXES
from ...quantize.patches import Lora, Merge
from ...quantize.plan import without_layers
from ...quantize.values import LayerValues, layer_values
from ...spec import Reading, TensorSpec
from .lora_key_map import host_key_map


class _Watched(dict[str, torch.Tensor]):
    """Notes the keys that are read, since ComfyUI only logs the others."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__(tensors)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> torch.Tensor:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:  # type: ignore[override]
        self.read.add(key)
        return super().get(key, default)


@dataclass(frozen=True)
class _Patch:
    lora: Lora
    change: Any  # One of ComfyUI's adapters, or a tuple such as ("diff", ...).
    offset: Any = None  # The part of a fused layer.
    function: Callable[[torch.Tensor], torch.Tensor] | None = None

    def as_hosts(self, function: Any = None) -> tuple[Any, ...]:
        return self.lora.strength, self.change, 1.0, self.offset, function


def _sources(reading: Reading) -> dict[str, LayerValues]:
    """Every tensor that a patch can change, by key."""
    sources = {
        key: LayerValues(reading.path, key, spec.shape, spec)
        for key, spec in reading.tensors.items()
        if spec.dtype.is_floating_point and spec.shape and all(spec.shape)
    }
    return sources | {f"{name}.weight": source for name, source in layer_values(reading, {}).items()}


def _read_lora(lora: Lora) -> _Watched:
    if lora.path.suffix.lower() in MODEL_SUFFIXES:
        Checkpoint(lora.path)  # It says what is wrong with a damaged file.
    return _Watched(comfy.lora_convert.convert_lora(comfy.utils.load_torch_file(str(lora.path), safe_load=True)))


def _unpacked(target: Any) -> tuple[Any, ...]:
    """A key, with its offset and function if it has them."""
    return (target, None, None) if isinstance(target, str) else (*target, None)[:3]


def _padded(source: LayerValues, shape: tuple[int, ...]) -> TensorSpec:
    dtype = source.spec.dtype if isinstance(source.spec, TensorSpec) and not source.spec.decoded else torch.bfloat16

    def load() -> torch.Tensor:
        return comfy.lora.pad_tensor_to_shape(source.values(torch.device("cpu")).to(dtype), list(shape))

    return TensorSpec(shape, dtype, math.prod(shape) * dtype.itemsize, load)


def _widened(reading: Reading, sources: dict[str, LayerValues], patches: dict[str, list[_Patch]]) -> Reading:
    """A control LoRA gives the model's first layer more inputs."""
    for key, own in patches.items():
        weight = torch.empty(sources[key].shape, device="meta")
        shape = tuple(comfy.lora.calculate_shape([patch.as_hosts() for patch in own], weight, key))
        if shape != sources[key].shape:
            reading = without_layers(reading, [key.removesuffix(".weight")])
            reading.tensors[key] = _padded(sources[key], shape)
    return reading


class _Merger:
    """ComfyUI patches a whole weight at once, and the converter asks for rows. So the latest weight is kept."""

    def __init__(self, merge: Merge, patches: dict[str, list[_Patch]]) -> None:
        self._sources, self._patches, self._unmatched = _sources(merge.reading), patches, merge.unmatched
        self._latest: dict[str, torch.Tensor] = {}

    def _applied(self, patch: _Patch, weight: torch.Tensor, key: str) -> torch.Tensor:
        changes = []  # ComfyUI only logs a patch that does not fit. One that does passes through its function.

        def watch(change: torch.Tensor) -> torch.Tensor:
            changes.append(change.shape)
            return change if patch.function is None else patch.function(change)

        weight = comfy.lora.calculate_weight([patch.as_hosts(watch)], weight, key)
        if not changes and not (isinstance(patch.change, tuple) and patch.change[0] == "set"):
            self._unmatched[patch.lora.path.name].add(f"{key} (its shape differs)")
        return weight

    def _patched(self, key: str, device: torch.device) -> torch.Tensor:
        source = self._sources[key]
        weight = source.open(device)(slice(0, source.shape[0]))
        was_finite = weight.isfinite().all()
        for patch in self._patches[key]:
            weight = self._applied(patch, weight, key)
            if was_finite and not weight.isfinite().all():
                raise CheckpointError(patch.lora.path, "It gives NaN or infinite values.", "Use another LoRA.", key)
        return weight

    def patch(self, key: str, values: torch.Tensor, rows: slice) -> None:
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = self._patched(key, values.device)
        values.copy_(self._latest[key][rows])


def merge_as_comfyui(reading: Reading, loras: Sequence[Lora]) -> Merge | None:
    """None if ComfyUI recognises no diffusion model in the file."""
    sources = _sources(reading)
    if (key_map := host_key_map(reading, {key: source.shape for key, source in sources.items()})) is None:
        return None
    merge = Merge(reading)
    patches: dict[str, list[_Patch]] = defaultdict(list)
    for lora in loras:
        tensors = _read_lora(lora)
        loaded = comfy.lora.load_lora(tensors, key_map.names, log_missing=False)
        for target, change in loaded.items():
            key, offset, function = _unpacked(target)
            if key not in key_map.places:  # A change to a bias that the layer does not have.
                merge.unmatched[lora.path.name].add(key)
            elif lora.strength:
                file_key, part = key_map.places[key]
                patches[file_key].append(_Patch(lora, change, offset or part, function))
        merge.leftovers[lora] = {key: value for key, value in tensors.items() if key not in tensors.read}, bool(loaded)
    merge.reading = _widened(reading, sources, patches)
    merger = _Merger(merge, patches)
    merge.patches = {key: partial(merger.patch, key) for key in patches}
    return merge
