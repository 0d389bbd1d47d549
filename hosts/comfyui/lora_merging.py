"""LoRAs for the Convert node, matched and computed by ComfyUI itself, so that it takes whatever Load LoRA takes.

ComfyUI's map from a LoRA's names to the model's tensors is made from the file's header, without building the model.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.model_detection
import comfy.utils
import torch

from ...loaders.checkpoint import Checkpoint, TensorSpec
from ...loaders.errors import CheckpointError
from ...loaders.quantize.lora_files import Lora, Merge, declared_alphas
from ...loaders.quantize.plan import without_layers
from ...loaders.quantize.values import LayerValues, layer_values

State = dict[str, torch.Tensor]
Place = tuple[str, tuple[int, int, int] | None]  # A file's key, and ComfyUI's (axis, start, length) for a part of it.

_MOST_READ = 1 << 12  # Elements. ComfyUI tells some models apart by the values of a small tensor.


@dataclass(frozen=True)
class KeyMap:
    names: dict[str, Any]  # What `comfy.lora.load_lora` takes.
    places: dict[str, Place]  # Where each of the model's keys is in the file.


def _places(renamed: State, stored: State) -> dict[str, Place]:
    """ComfyUI renames tensors as it loads, and splits some by rows. Their storage still tells which they were."""
    by_storage = {tensor.untyped_storage()._cdata: key for key, tensor in stored.items()}
    places: dict[str, Place] = {}
    for name, tensor in renamed.items():
        key = by_storage.get(tensor.untyped_storage()._cdata)
        if key is None or tensor.stride() != stored[key].stride() or tensor.shape[1:] != stored[key].shape[1:]:
            continue
        part = 0, int(tensor.storage_offset()) // tensor.stride(0), len(tensor)
        places[name] = key, None if tensor.shape == stored[key].shape else part
    return places


def host_key_map(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> KeyMap | None:
    """`shapes` are those of the tensors that may be patched. None if ComfyUI recognises no diffusion model."""
    state = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    for key, spec in checkpoint.tensors.items():
        if math.prod(spec.shape) <= _MOST_READ:
            state[key] = spec.load().clone()
    stored = {key: state[key] for key in shapes}
    prefix = comfy.model_detection.unet_prefix_from_state_dict(state)
    inner = comfy.utils.state_dict_prefix_replace(dict(state), {prefix: ""}, filter_keys=True) or dict(state)
    config = comfy.model_detection.model_config_from_unet(inner, "", metadata=checkpoint.metadata)
    if config is None:
        return None
    # The map needs only the model's class, its settings and its keys.
    config.unet_config["disable_unet_model_creation"] = True
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model(inner, "", device=torch.device("cpu"))
    diffusion = {f"diffusion_model.{key}": tensor for key, tensor in config.process_unet_state_dict(inner).items()}
    model.state_dict = lambda: diffusion
    encoders = config.process_clip_state_dict(dict(state))
    names = comfy.lora.model_lora_keys_unet(model, {})
    names = comfy.lora.model_lora_keys_clip(SimpleNamespace(state_dict=lambda: encoders), names)
    places = _places(diffusion | encoders, stored)
    return KeyMap({name: to for name, to in names.items() if (to if isinstance(to, str) else to[0]) in places}, places)


class _NotingReads(dict[str, torch.Tensor]):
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

    def as_comfyui_patch(self, function: Any = None) -> tuple[Any, ...]:
        return self.lora.strength, self.change, 1.0, self.offset, function


def _sources(checkpoint: Checkpoint) -> dict[str, LayerValues]:
    """Every tensor that a patch can change, by key."""
    sources = {
        key: LayerValues(checkpoint.path, key, spec.shape, spec)
        for key, spec in checkpoint.tensors.items()
        if spec.dtype.is_floating_point and spec.shape and all(spec.shape)
    }
    return sources | {f"{name}.weight": source for name, source in layer_values(checkpoint, {}).items()}


def _read_lora(lora: Lora, merge: Merge) -> _NotingReads:
    tensors, metadata = comfy.utils.load_torch_file(str(lora.path), safe_load=True, return_metadata=True)
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}
    return _NotingReads(comfy.lora_convert.convert_lora(tensors | declared_alphas(lora, metadata or {}, shapes, merge)))


def _split_target(target: Any) -> tuple[Any, ...]:
    """A key, with its offset and function if it has them."""
    return (target, None, None) if isinstance(target, str) else (*target, None)[:3]


def _pad_layer(source: LayerValues, shape: tuple[int, ...]) -> TensorSpec:
    dtype = source.spec.dtype if isinstance(source.spec, TensorSpec) and not source.spec.decoded else torch.bfloat16

    def load() -> torch.Tensor:
        return comfy.lora.pad_tensor_to_shape(source.values(torch.device("cpu")).to(dtype), list(shape))

    return TensorSpec(shape, dtype, math.prod(shape) * dtype.itemsize, load)


def _widen_layers(
    checkpoint: Checkpoint, sources: dict[str, LayerValues], patches: dict[str, list[_Patch]]
) -> Checkpoint:
    """A control LoRA gives the model's first layer more inputs."""
    for key, own in patches.items():
        weight = torch.empty(sources[key].shape, device="meta")
        shape = tuple(comfy.lora.calculate_shape([patch.as_comfyui_patch() for patch in own], weight, key))
        if shape != sources[key].shape:
            checkpoint = without_layers(checkpoint, [key.removesuffix(".weight")])
            checkpoint.tensors[key] = _pad_layer(sources[key], shape)
    return checkpoint


class _Merger:
    """ComfyUI patches a whole weight at once, and the converter asks for rows. So the latest weight is kept."""

    def __init__(self, merge: Merge, patches: dict[str, list[_Patch]]) -> None:
        self._sources, self._patches, self._unmatched = _sources(merge.checkpoint), patches, merge.unmatched
        self._latest: dict[str, torch.Tensor] = {}

    def _apply(self, patch: _Patch, weight: torch.Tensor, key: str) -> torch.Tensor:
        changes = []  # ComfyUI only logs a patch that does not fit. One that does passes through its function.

        def watch(change: torch.Tensor) -> torch.Tensor:
            changes.append(change.shape)
            return change if patch.function is None else patch.function(change)

        weight = comfy.lora.calculate_weight([patch.as_comfyui_patch(watch)], weight, key)
        if not changes and not (isinstance(patch.change, tuple) and patch.change[0] == "set"):
            self._unmatched[patch.lora.path.name].add(f"{key} (its shape differs)")
        return weight

    def _patch_weight(self, key: str, device: torch.device) -> torch.Tensor:
        source = self._sources[key]
        weight = source.open(device)(slice(0, source.shape[0]))
        was_finite = weight.isfinite().all()
        for patch in self._patches[key]:
            weight = self._apply(patch, weight, key)
            if was_finite and not weight.isfinite().all():
                raise CheckpointError(patch.lora.path, "It gives NaN or infinite values.", "Use another LoRA.", key)
        return weight

    def patch(self, key: str, values: torch.Tensor, rows: slice) -> None:
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = self._patch_weight(key, values.device)
        values.copy_(self._latest[key][rows])


def merge_as_comfyui(checkpoint: Checkpoint, loras: Sequence[Lora]) -> Merge | None:
    """None if ComfyUI recognises no diffusion model in the file."""
    sources = _sources(checkpoint)
    if (key_map := host_key_map(checkpoint, {key: source.shape for key, source in sources.items()})) is None:
        return None
    merge = Merge(checkpoint)
    patches: dict[str, list[_Patch]] = defaultdict(list)
    for lora in loras:
        tensors = _read_lora(lora, merge)
        loaded = comfy.lora.load_lora(tensors, key_map.names, log_missing=False)
        for target, change in loaded.items():
            key, offset, function = _split_target(target)
            if key not in key_map.places:  # A change to a bias that the layer does not have.
                merge.unmatched[lora.path.name].add(key)
            elif lora.strength:
                file_key, part = key_map.places[key]
                patches[file_key].append(_Patch(lora, change, offset or part, function))
        merge.leftovers[lora] = {key: value for key, value in tensors.items() if key not in tensors.read}, bool(loaded)
    merge.checkpoint = _widen_layers(checkpoint, sources, patches)
    merger = _Merger(merge, patches)
    merge.patches = {key: partial(merger.patch, key) for key in patches}
    return merge
