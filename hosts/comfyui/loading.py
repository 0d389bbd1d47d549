"""Models, text encoders and full checkpoints for native graphs. ComfyUI detects and builds them; we supply layers."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.model_detection
import comfy.model_management
import comfy.sd
import folder_paths
import torch

from ...loaders.checkpoint import Notice
from ...loaders.errors import CheckpointError, list_briefly
from ...loaders.evidence.blocks import pruned_blocks
from ...loaders.options import Options
from ...loaders.report import Report, describe
from .. import model_reports
from . import encoder_files, internals, load_check
from .file_kinds import refuse_controlnet, unknown_model_error
from .files import load_lazily, read_file
from .fused import guard_fused_paths
from .lazy_weights import EXPANDED, LazyWeight, expand_leftovers
from .operations import marker, operations
from .patcher import adopt
from .precise_steps import spare_first_steps
from .pruned_blocks import placeholders, skip_blocks
from .stand_ins import watch

_ENCODER_PREFIXES = ("text_encoders.", "cond_stage_model.", "conditioner.")  # In an all-in-one checkpoint.


class _File:
    """A checkpoint as the state dict that ComfyUI's loading functions take."""

    def __init__(self, path: str, options: Options, is_encoder: bool = False) -> None:
        internals.check_host()
        self.path, self.options = path, options
        self.checkpoint = read_file(path, options)
        if is_encoder:
            self.checkpoint = encoder_files.encoder_part(self.checkpoint)
        self.state = load_lazily(self.checkpoint, options)
        self.weights = [each for each in self.state.values() if isinstance(each, LazyWeight)]
        self.state |= {f"{weight.layer}.comfy_quant": marker() for weight in self.weights}
        # ComfyUI would apply the header's declarations a second time.
        self.metadata = {
            key: value for key, value in self.checkpoint.metadata.items() if key != "_quantization_metadata"
        }
        if is_encoder:
            self.state = encoder_files.as_comfyui_names(path, self.state)
        self.keys = set(self.state)  # ComfyUI takes tensors out of the state dict.
        self.shapes = {key: tensor.shape for key, tensor in self.state.items()}
        self.model_prefix = comfy.model_detection.unet_prefix_from_state_dict(self.state)
        if not any(key.startswith(self.model_prefix) for key in self.keys):
            self.model_prefix = ""
        own = (key.removeprefix(self.model_prefix) for key in self.keys if key.startswith(self.model_prefix))
        self.pruned = [] if is_encoder else pruned_blocks(own)
        self.state |= placeholders([self.model_prefix + name for name in self.pruned])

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


def _model_options(files: Sequence[_File], options: Options, device: torch.device | None = None) -> dict[str, Any]:
    if not any(file.weights for file in files):
        return {}
    return {"custom_operations": operations(options, device or comfy.model_management.get_torch_device())}


def _check_load(files: Sequence[_File], model: Any, is_all_in_one: bool) -> list[Notice]:
    first, path = files[0], " and ".join(file.path for file in files)
    weights = [weight for file in files for weight in file.weights]
    is_encoder = not hasattr(model, "diffusion_model")
    if not is_encoder:
        skip_blocks(path, model.diffusion_model, first.pruned)
    keys = encoder_files.idle_keys(model).union(*(file.keys for file in files))
    load_check.check_blocks(path, model, keys, is_encoder)
    if is_encoder:
        if is_all_in_one:
            weights = [each for each in weights if each.layer.startswith(_ENCODER_PREFIXES)]
        if unused := load_check.check_text_encoder(path, model, weights):
            first.checkpoint.evidence.append(f"{list_briefly(unused)}: no part of the text encoder, so not loaded.")
        return []
    if not weights:
        return load_check.check_float_model(path, model, first.shapes, first.model_prefix)
    return load_check.check_diffusion_model(path, model.diffusion_model, weights, first.state, first.model_prefix)


def _take_over(patcher: Any, files: Sequence[_File]) -> None:
    adopt(patcher, [stamp for file in files for stamp in file.checkpoint.stamps])
    guard_fused_paths(patcher.model)
    if hasattr(patcher.model, "diffusion_model") and any(file.has_4_bit_layers for file in files):
        spare_first_steps(patcher, files[0].options)
    watch(patcher.model)


def _finish(files: Sequence[_File], patchers: Sequence[Any], vae: Any = None, is_all_in_one: bool = False) -> None:
    """Checks the load, takes over the patchers, and logs the one summary. A VAE's patcher stays ComfyUI's."""
    parts = [*patchers] if vae is None else [*patchers, vae]
    for patcher in parts:
        expand_leftovers(patcher.model)
    notices = [(each.model, notice) for each in patchers for notice in _check_load(files, each.model, is_all_in_one)]
    report, *rest = (file.report(patchers[0].load_device) for file in files)
    for other in rest:
        report = report.joined(other)
    # ComfyUI casts and leaves out tensors as it likes, so the size is counted in the models.
    models = [getattr(patcher.model, "diffusion_model", patcher.model) for patcher in parts]
    report.loaded_bytes = sum(map(model_reports.model_bytes, models))
    for patcher in patchers:
        if any(file.weights for file in files):
            _take_over(patcher, files)
        model_reports.remember(getattr(patcher.model, "diffusion_model", patcher.model), report, files[0].options)
    logging.info("quantloader: %s", model_reports.latest_report(report.path, files[0].options))
    for model, notice in notices:
        model_reports.warn(model, notice)


def load_diffusion_model(path: str, options: Options, disable_dynamic: bool = False) -> Any:
    file = _File(path, options)
    refuse_controlnet(file.checkpoint)
    patcher = comfy.sd.load_diffusion_model_state_dict(
        file.state, _model_options([file], options), metadata=file.metadata, disable_dynamic=disable_dynamic
    )
    if patcher is None:
        raise unknown_model_error(path)
    _finish([file], [patcher])
    patcher.cached_patcher_init = (load_diffusion_model, (path, options))
    return patcher


def load_text_encoder(
    paths: Sequence[str], family: str, on_cpu: bool, options: Options, disable_dynamic: bool = False
) -> Any:
    files = [_File(path, options, is_encoder=True) for path in paths]
    device = torch.device("cpu") if on_cpu else comfy.model_management.text_encoder_device()
    model_options = _model_options(files, options, device)
    if on_cpu:
        model_options["load_device"] = model_options["offload_device"] = device
    states = [dict(file.state) for file in files]  # ComfyUI changes these.
    clip = comfy.sd.load_text_encoder_state_dicts(
        states,
        embedding_directory=folder_paths.get_folder_paths("embeddings"),
        clip_type=getattr(comfy.sd.CLIPType, family.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION),
        model_options=model_options,
        disable_dynamic=disable_dynamic,
    )
    for file, renamed in zip(files, states, strict=True):
        file.keys |= renamed.keys()  # Or a renamed CLIP-G would seem to have only the blocks of the CLIP-L beside it.
        arrived = any(weight.uses for weight in file.weights)
        if not arrived and not encoder_files.reached(file.state, clip.cond_stage_model):
            remedy = "Check the node's type, and pick a text encoder made for ComfyUI. For a new one, update ComfyUI."
            raise CheckpointError(file.path, f"ComfyUI does not recognise it as a {family} text encoder.", remedy)
    _finish(files, [clip.patcher])
    clip.patcher.cached_patcher_init = (_reload_text_encoder, (paths, family, on_cpu, options))
    return clip


def _reload_text_encoder(*arguments: Any, disable_dynamic: bool = False) -> Any:
    return load_text_encoder(*arguments, disable_dynamic=disable_dynamic).patcher  # type: ignore[misc]


def load_checkpoint(
    path: str, options: Options, parts: Sequence[str] = ("model", "clip", "vae"), disable_dynamic: bool = False
) -> tuple[Any, Any, Any]:
    file = _File(path, options)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(file.state)
    if comfy.model_detection.model_config_from_unet(file.state, prefix, metadata=file.metadata) is None:
        remedy = "If it holds a diffusion model alone, put it in diffusion_models and use Load FP8/NVFP4 Model."
        raise CheckpointError(path, "ComfyUI does not recognise an all-in-one checkpoint in it.", remedy)
    model, clip, vae, _ = comfy.sd.load_state_dict_guess_config(
        file.state,
        output_model="model" in parts,
        output_clip="clip" in parts,
        output_vae="vae" in parts,
        embedding_directory=folder_paths.get_folder_paths("embeddings"),
        model_options=_model_options([file], options),
        te_model_options=_model_options([file], replace(options, matmul="exact")),
        metadata=file.metadata,
        disable_dynamic=disable_dynamic,
    )
    patchers = {"model": model, "clip": getattr(clip, "patcher", None), "vae": getattr(vae, "patcher", None)}
    for part, patcher in patchers.items():
        if patcher is not None:
            patcher.cached_patcher_init = (_reload_part, (path, options, part))
    if packed := [patchers[part] for part in ("model", "clip") if patchers[part] is not None]:
        _finish([file], packed, patchers["vae"], is_all_in_one=True)
    elif patchers["vae"] is not None:
        expand_leftovers(patchers["vae"].model)
    return model, clip, vae


def _reload_part(path: str, options: Options, part: str, disable_dynamic: bool = False) -> Any:
    model, clip, vae = load_checkpoint(path, options, [part], disable_dynamic)
    return model or (clip or vae).patcher
