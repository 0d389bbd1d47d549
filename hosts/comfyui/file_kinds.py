"""Whether ComfyUI would take a file for a diffusion model or for a text encoder, from its header alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import comfy.model_detection
import comfy.sd
import torch

from ...loaders.checkpoint import Checkpoint, Notice
from ...loaders.errors import CheckpointError
from .encoder_files import holds_ltx_projection, is_wans_umt5

_State = dict[str, torch.Tensor]

# ComfyUI loads these although `detect_te_model` knows none: OpenCLIP, Hunyuan-DiT's BERT, and MiniMax Music.
_UNDETECTED_ENCODER_KEYS = (
    "transformer.resblocks.0.ln_1.weight",
    "bert.encoder.layer.0.attention.self.query.weight",
    "model.audio_decoder.projection.weight",
)
_LEAST_VOCABULARY = 20_000  # Rows of a token embedding.
# A ControlNet copies its model's first blocks, so ComfyUI's detection takes it for that model.
_CONTROLNET_LAYERS = ("zero_convs.", "controlnet_blocks.")


def _shapes_only(checkpoint: Checkpoint) -> _State:
    shapes = {key: spec.shape for key, spec in checkpoint.tensors.items()}
    shapes |= {f"{name}.weight": layer.scheme.shape for name, layer in checkpoint.layers.items()}
    shapes |= {f"{name}.weight": layer.shape for name, layer in checkpoint.kitchen_layers.items()}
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
    if is_wans_umt5(state) or any(key in state for key in _UNDETECTED_ENCODER_KEYS):
        return True
    return _detects(lambda: comfy.sd.detect_te_model(state))


def _has_vocabulary(state: _State) -> bool:
    return any(tensor.dim() == 2 and len(tensor) >= _LEAST_VOCABULARY for tensor in state.values())


def _is_controlnet(keys: Iterable[str]) -> bool:
    return any(key.startswith(_CONTROLNET_LAYERS) for key in keys)


def unknown_model_error(path: str | Path) -> CheckpointError:
    remedy = "Pick a diffusion model, not a LoRA, VAE, ControlNet or other add-on. For a new model, update ComfyUI."
    return CheckpointError(path, "ComfyUI does not recognise a diffusion model in it.", remedy)


def refuse_controlnet(checkpoint: Checkpoint) -> None:
    """ComfyUI would load it, and sample with empty memory for the model's last layer."""
    if _is_controlnet([*checkpoint.tensors, *checkpoint.layers, *checkpoint.kitchen_layers]):
        remedy = "Pick a diffusion model here. This file goes in controlnet, for Load ControlNet Model."
        raise CheckpointError(checkpoint.path, "It is a ControlNet, not a diffusion model.", remedy)


def check_diffusion_model(checkpoint: Checkpoint) -> None:
    refuse_controlnet(checkpoint)
    state = _shapes_only(checkpoint)
    if _has_model(state, "") or _has_prefixed_model(state):
        return
    if _has_encoder(state):
        remedy = "Pick a diffusion model here. This file goes in text_encoders, for Load FP8/NVFP4 Text Encoder."
        raise CheckpointError(checkpoint.path, "It is a text encoder, not a diffusion model.", remedy)
    if not _has_diffusers_model(state):
        raise unknown_model_error(checkpoint.path)


def check_all_in_one(checkpoint: Checkpoint) -> None:
    check_diffusion_model(checkpoint)
    if not _has_prefixed_model(_shapes_only(checkpoint)):
        remedy = "Put it in diffusion_models, and use Load FP8/NVFP4 Model."
        raise CheckpointError(checkpoint.path, "It is a diffusion model alone, not an all-in-one checkpoint.", remedy)


def _check_unknown_encoder(path: Path, state: _State) -> Notice:
    """One with a vocabulary is only warned of, since a newer ComfyUI may know it by the node's type alone."""
    if not _is_controlnet(state) and (_has_model(state, "") or _has_prefixed_model(state)):
        remedy = "Pick a text encoder here. This file goes in diffusion_models, for Load FP8/NVFP4 Model."
        raise CheckpointError(path, "It is a diffusion model, not a text encoder.", remedy)
    if not _has_vocabulary(state):
        remedy = "Pick a text encoder, not a VAE, LoRA, ControlNet, upscaler or CLIP vision model."
        raise CheckpointError(path, "It is not a text encoder.", remedy)
    remedy = "Pick a text encoder made for ComfyUI. For a new one, update ComfyUI."
    return Notice(f"ComfyUI does not recognise {path.name}, so it will probably not load.", remedy)


def check_text_encoders(checkpoints: Sequence[Checkpoint]) -> list[Notice]:
    """For the files of one node. Gives a warning for each that the header leaves in doubt."""
    notices, ltx_parts = [], []
    for checkpoint in checkpoints:
        state = _shapes_only(checkpoint)
        if _has_encoder(state):
            continue
        if holds_ltx_projection(state):
            ltx_parts.append(checkpoint)
        else:
            notices.append(_check_unknown_encoder(Path(checkpoint.path), state))
    if len(ltx_parts) == len(checkpoints):
        remedy = "Pick Gemma as clip_name, and this file as clip_name2 or ckpt_name."
        raise CheckpointError(checkpoints[0].path, "Of LTX's text encoder, it holds only the end.", remedy)
    return notices
