"""Whether ComfyUI would take a file for a diffusion model or for a text encoder, from its header alone.

An unknown text encoder is not refused here: it may still load, after ComfyUI has renamed its keys.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import comfy.model_detection
import comfy.sd
import torch

from ...loaders.checkpoint import Checkpoint
from ...loaders.errors import CheckpointError
from .encoder_files import holds_ltx_projection, is_wans_umt5

_State = dict[str, torch.Tensor]


def _shapes_only(checkpoint: Checkpoint) -> _State:
    shapes = {key: spec.shape for key, spec in checkpoint.tensors.items()}
    shapes |= {f"{name}.weight": layer.scheme.shape for name, layer in checkpoint.layers.items()}
    shapes |= {f"{name}.weight": layer.shape for name, layer in checkpoint.foreign.items()}
    return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}


def _detects(detect: Callable[[], object]) -> bool:
    try:
        return detect() is not None
    except Exception:  # It knew a first key, then wanted a value or a tensor that the header does not give.
        return True


def _has_model(state: _State, prefix: str) -> bool:
    return _detects(lambda: comfy.model_detection.detect_unet_config(state, prefix))


def _has_prefixed_model(state: _State) -> bool:
    return _has_model(state, comfy.model_detection.unet_prefix_from_state_dict(state))


def _has_diffusers_model(state: _State) -> bool:
    """In diffusers' names, which ComfyUI's loader tries last."""
    prefix = comfy.model_detection.unet_prefix_from_state_dict(state)
    part = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)} or state
    return _detects(lambda: comfy.model_detection.convert_diffusers_mmdit(dict(part), "")) or _detects(
        lambda: comfy.model_detection.model_config_from_diffusers_unet(part)
    )


def _has_encoder(state: _State) -> bool:
    return is_wans_umt5(state) or _detects(lambda: comfy.sd.detect_te_model(state))


def unknown_model_error(path: str | Path) -> CheckpointError:
    remedy = "Pick a diffusion model, not a LoRA, VAE, ControlNet or other add-on. For a new model, update ComfyUI."
    return CheckpointError(path, "ComfyUI does not recognise a diffusion model in it.", remedy)


def check_diffusion_model(checkpoint: Checkpoint) -> None:
    state = _shapes_only(checkpoint)
    if _has_model(state, "") or _has_prefixed_model(state):
        return
    if _has_encoder(state):
        remedy = "Pick a diffusion model here. This file goes in text_encoders, for Load FP8/NVFP4 Text Encoder."
        raise CheckpointError(checkpoint.path, "It is a text encoder, not a diffusion model.", remedy)
    if not _has_diffusers_model(state):
        raise unknown_model_error(checkpoint.path)


def check_text_encoder(checkpoint: Checkpoint) -> None:
    state = _shapes_only(checkpoint)
    if _has_encoder(state) or holds_ltx_projection(state):
        return
    if _has_model(state, "") or _has_prefixed_model(state):
        remedy = "Pick a text encoder here. This file goes in diffusion_models, for Load FP8/NVFP4 Model."
        raise CheckpointError(checkpoint.path, "It is a diffusion model, not a text encoder.", remedy)


def check_all_in_one(checkpoint: Checkpoint) -> None:
    check_diffusion_model(checkpoint)
    state = _shapes_only(checkpoint)
    if _has_model(state, "") and not _has_prefixed_model(state):
        remedy = "Put it in diffusion_models, and use Load FP8/NVFP4 Model."
        raise CheckpointError(checkpoint.path, "It is a diffusion model alone, not an all-in-one checkpoint.", remedy)
