"""Reading a checkpoint inside ComfyUI."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.utils
import torch

from ...loaders.checkpoint import Checkpoint, KitchenLayerSpec, Notice
from ...loaders.corrections import SMOOTHING, Corrections
from ...loaders.evidence.blocks import pruned_blocks
from ...loaders.files.gguf_header import GGUF_SUFFIX, is_gguf
from ...loaders.open import open_checkpoint
from ...loaders.options import Options
from ...loaders.report import Report, describe
from ...loaders.state_dict import materialize
from ...ops.packed import PackedWeight, crop_padding
from . import encoder_files, internals
from .execution import progress_bar, quantizing_device
from .gguf_mapping import map_gguf
from .lazy_weights import EXPANDED, LazyWeight
from .operations import marker
from .pruned_blocks import placeholders


def _open_with_host(path: Path) -> dict[str, torch.Tensor]:
    """Dynamic VRAM streams weights straight from the disk, but only from storages that ComfyUI mapped itself."""
    if is_gguf(path):
        return map_gguf(path)
    if path.suffix.lower() == GGUF_SUFFIX:  # A misnamed safetensors file, which ComfyUI would take for a pickle.
        return {}
    return comfy.utils.load_torch_file(str(path), safe_load=True)


def read_file(path: str, options: Options) -> Checkpoint:
    return open_checkpoint(
        path,
        options,
        rename=True,
        open_file=_open_with_host,
        host_formats=internals.host_formats(),
        device=quantizing_device(),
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


def _load_lazily(checkpoint: Checkpoint, options: Options) -> dict[str, torch.Tensor]:
    """A state dict in which each quantized layer, with its corrections, is one `LazyWeight`."""
    loaders: dict[str, Callable[[], Any]]
    loaders = {name: partial(_load_packed, checkpoint, name) for name in checkpoint.layers}
    loaders |= {name: partial(_load_kitchen, spec) for name, spec in checkpoint.kitchen_layers.items()}
    weights = _load_each(loaders)
    state = materialize(replace(checkpoint, layers={}, kitchen_layers={}), torch.float32, options, progress_bar())
    for name, weight in weights.items():
        low_rank = checkpoint.low_rank[name].load() if name in checkpoint.low_rank else None
        corrections = Corrections(state.pop(f"{name}.{SMOOTHING}", None), low_rank)
        state[f"{name}.weight"] = LazyWeight(str(checkpoint.path), name, weight, corrections)
    return state


class LoadedFile:
    """A checkpoint as the state dict that ComfyUI's loading functions take."""

    def __init__(self, path: str, options: Options, is_encoder: bool = False) -> None:
        internals.check_host()
        self.path, self.options = path, options
        self.checkpoint = read_file(path, options)
        if is_encoder:
            self.checkpoint = encoder_files.encoder_part(self.checkpoint)
        self.state = _load_lazily(self.checkpoint, options)
        self.weights = [each for each in self.state.values() if isinstance(each, LazyWeight)]
        self.state |= {f"{weight.layer}.comfy_quant": marker() for weight in self.weights}
        # ComfyUI would apply the header's declarations a second time.
        self.metadata = {
            key: value for key, value in self.checkpoint.metadata.items() if key != "_quantization_metadata"
        }
        if is_encoder:
            self.state = encoder_files.as_comfyui_names(path, self.state)
        self.keys = set(self.state)
        self.model_prefix = comfy.model_detection.unet_prefix_from_state_dict(self.state)
        if not any(key.startswith(self.model_prefix) for key in self.keys):
            self.model_prefix = ""
        own = (key.removeprefix(self.model_prefix) for key in self.keys if key.startswith(self.model_prefix))
        self.pruned = [] if is_encoder else pruned_blocks(own)
        self.state |= placeholders([self.model_prefix + name for name in self.pruned])
        # ComfyUI takes tensors out of `state`, so this keeps their shapes and dtypes.
        self.shown = {key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in self.state.items()}

    @property
    def has_4_bit_layers(self) -> bool:
        return any(layer.scheme.code_type.bits < 8 for layer in self.checkpoint.layers.values())

    def report(self, device: torch.device) -> Report:
        report = describe(self.checkpoint, self.options, device)
        if expanded := [weight.layer for weight in self.weights if weight.uses == {EXPANDED}]:
            message = (
                f"{len(expanded)} quantized layers, such as {expanded[0]}, were expanded to 16 or 32 bits, because "
                "ComfyUI rearranges them as it loads or does not run them as ordinary linear layers. The result is "
                "right, but they take more memory and get no fast kernel."
            )
            report.warnings.append(Notice(message, "If they are many, look for a file made for ComfyUI."))
        return report
