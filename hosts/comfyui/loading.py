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
from ...loaders.errors import CheckpointError
from ...loaders.files.stamps import check_unchanged
from ...loaders.options import Options
from .. import model_reports
from . import encoder_files
from .encoder_check import check_encoder_model
from .file_kinds import refuse_controlnet, unknown_model_error
from .files import LoadedFile
from .fused import guard_fused_paths
from .lazy_weights import expand_leftovers
from .load_check import check_float_model, check_quantized_model
from .operations import operations
from .patcher import adopt
from .precise_steps import spare_first_steps
from .pruned_blocks import skip_blocks
from .stand_ins import watch

_ENCODER_PREFIXES = ("text_encoders.", "cond_stage_model.", "conditioner.")  # In an all-in-one checkpoint.


def _model_options(files: Sequence[LoadedFile], options: Options, device: torch.device | None = None) -> dict[str, Any]:
    if not any(file.weights for file in files):
        return {}
    return {"custom_operations": operations(options, device or comfy.model_management.get_torch_device())}


def _check_load(files: Sequence[LoadedFile], model: Any, is_all_in_one: bool) -> list[Notice]:
    weights = [weight for file in files for weight in file.weights]
    if not hasattr(model, "diffusion_model"):
        if is_all_in_one:
            weights = [each for each in weights if each.layer.startswith(_ENCODER_PREFIXES)]
        return check_encoder_model(files, model, weights)
    (file,) = files
    skip_blocks(file.path, model.diffusion_model, file.pruned)
    return check_quantized_model(file, model.diffusion_model) if weights else check_float_model(file, model)


def _take_over(patcher: Any, files: Sequence[LoadedFile]) -> None:
    stamps = [stamp for file in files for stamp in file.checkpoint.stamps]
    adopt(patcher, stamps)
    guard_fused_paths(patcher.model)
    if hasattr(patcher.model, "diffusion_model") and any(file.has_4_bit_layers for file in files):
        spare_first_steps(patcher, files[0].options)
    watch(patcher.model)
    if not hasattr(patcher.model, "diffusion_model"):  # A model's patcher does this when sampling ends.
        for encoder in patcher.model.children():
            encoder.register_forward_hook(torch.compiler.disable(lambda *_: check_unchanged(stamps)))


def _finish(files: Sequence[LoadedFile], patchers: Sequence[Any], vae: Any = None, is_all_in_one: bool = False) -> None:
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
    file = LoadedFile(path, options)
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
    files = [LoadedFile(path, options, is_encoder=True) for path in paths]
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
    file = LoadedFile(path, options)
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
