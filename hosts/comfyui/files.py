"""Reading a checkpoint inside ComfyUI."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import comfy.utils
import torch

from ...loaders.checkpoint import Checkpoint, KitchenLayerSpec
from ...loaders.corrections import SMOOTHING, Corrections
from ...loaders.files.gguf_header import GGUF_SUFFIX, is_gguf
from ...loaders.open import open_checkpoint
from ...loaders.options import Options
from ...loaders.state_dict import materialize
from ...ops.packed import PackedWeight, crop_padding
from .devices import quantizing_device
from .gguf_mapping import map_gguf
from .internals import host_formats
from .lazy_weights import LazyWeight
from .progress import progress_bar


def _open_with_host(path: Path) -> dict[str, torch.Tensor]:
    """Dynamic VRAM streams weights straight from the disk, but only from storages that ComfyUI mapped itself."""
    if is_gguf(path):
        return map_gguf(path)
    if path.suffix.lower() == GGUF_SUFFIX:  # A misnamed safetensors file, which ComfyUI would take for a pickle.
        return {}
    return comfy.utils.load_torch_file(str(path), safe_load=True)


def read_file(path: str, options: Options) -> Checkpoint:
    return open_checkpoint(
        path, options, rename=True, open_file=_open_with_host, host_formats=host_formats(), device=quantizing_device()
    )


def _load_packed(checkpoint: Checkpoint, name: str) -> PackedWeight:
    weight = checkpoint.layers[name].load()
    # The hosts size a model from its weights' shapes, so padding has to go first. A bias gives the true height.
    bias = checkpoint.tensors.get(f"{name}.bias")
    if bias is None or len(bias.shape) != 1:
        return weight
    return crop_padding(weight, (bias.shape[0], weight.scheme.shape[1])) or weight


def _load_kitchen(spec: KitchenLayerSpec) -> KitchenLayerSpec:
    """The spec with its tensors read, or quantized, now: within ComfyUI's own code there is no progress bar."""
    return replace(spec, stored=spec.stored().copy)


def _load_each(loaders: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    """With a progress bar that can be cancelled."""
    loaded, progress = {}, progress_bar()
    for name, load in loaders.items():
        loaded[name] = load()
        progress(len(loaded), len(loaders))
    return loaded


def load_lazily(checkpoint: Checkpoint, options: Options) -> dict[str, torch.Tensor]:
    """A state dict in which each quantized layer, with its corrections, is one `LazyWeight`."""
    loaders: dict[str, Callable[[], Any]]
    loaders = {name: partial(_load_packed, checkpoint, name) for name in checkpoint.layers}
    loaders |= {name: partial(_load_kitchen, spec) for name, spec in checkpoint.foreign.items()}
    weights = _load_each(loaders)
    state = materialize(replace(checkpoint, layers={}, foreign={}), torch.float32, options, progress_bar())
    for name, weight in weights.items():
        low_rank = checkpoint.low_rank[name].load() if name in checkpoint.low_rank else None
        corrections = Corrections(state.pop(f"{name}.{SMOOTHING}", None), low_rank)
        state[f"{name}.weight"] = LazyWeight(str(checkpoint.path), name, weight, corrections)
    return state
