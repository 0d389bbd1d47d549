"""ComfyUI's map from a LoRA's names to a model's tensors, made for a file without building its model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import comfy.lora
import comfy.model_detection
import comfy.utils
import torch

from ...spec import Reading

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


def host_key_map(reading: Reading, shapes: Mapping[str, tuple[int, ...]]) -> KeyMap | None:
    """`shapes` are those of the tensors that may be patched. None if ComfyUI recognises no diffusion model."""
    state = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    for key, spec in reading.tensors.items():
        if math.prod(spec.shape) <= _MOST_READ:
            state[key] = spec.load().clone()
    stored = {key: state[key] for key in shapes}
    prefix = comfy.model_detection.unet_prefix_from_state_dict(state)
    inner = comfy.utils.state_dict_prefix_replace(dict(state), {prefix: ""}, filter_keys=True) or dict(state)
    config = comfy.model_detection.model_config_from_unet(inner, "", metadata=reading.metadata)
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
