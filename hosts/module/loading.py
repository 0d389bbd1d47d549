"""Loading into any `nn.Module`, with no ComfyUI."""

from __future__ import annotations

import copy
import os
import re
from collections import Counter

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...loaders.checkpoint import Notice, PartialNotice
from ...loaders.errors import CheckpointError
from ...loaders.open import open_checkpoint
from ...loaders.options import Options
from ...loaders.report import Report, describe
from ...ops.tensor.layout import as_parameter
from ..model_reports import model_report
from .corrections import set_corrections, track_calls
from .names import named_for
from .placing import WRONG_MODEL, LoadedTensor, LoadPlan, TensorLoader, module_tensors
from .saving import make_savable
from .sharding import announce_new_shares, rank_device
from .state import add_state_hooks, guard_fusing, keep_integer_kernel

Path = str | os.PathLike[str]


def load_model(
    module: nn.Module,
    path: Path,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    matmul: str = "auto",
    activations: str = "auto",
    dialect: str = "auto",
    quantize: str | None = None,
    strict: bool = True,
) -> Report:
    """Loads a checkpoint into `module`, keeping linear layers and embeddings packed, and returns the report.

    Each tensor keeps the dtype and device that the module has for it, unless `dtype` or `device` is given; one on
    the meta device goes to the CPU. With `strict=False`, missing and extra tensors are warnings in the report. If
    this raises, the module is unchanged. After `fully_shard`, each rank keeps only its share.
    """
    options = Options(matmul, activations, dialect=dialect, quantize=quantize or "none")
    target = None if device is None else torch.device(device)
    rank = rank_device(module)
    # The module's own keys are a better judge of a missing block than the file's numbering.
    checkpoint = open_checkpoint(path, options, allow_partial=True)
    checkpoint = named_for(checkpoint, module, module_tensors(module))
    placement = TensorLoader(module, checkpoint, options, dtype, target).place_all()
    warnings = _check_keys(module, placement, path, strict)
    warnings += _add_unsaved_buffers(module, placement, path, rank or target, strict)
    warnings += _note_expanded(placement.expanded)
    _install(module, placement)
    report = describe(checkpoint, options, rank or _main_device(placement))
    report.warnings = [notice for notice in report.warnings if not isinstance(notice, PartialNotice)] + warnings
    if rank is not None:
        announce_new_shares(module)
        return report  # Of whole layers, which is what the kernels get.
    return model_report(module, report)


def _check_keys(module: nn.Module, placement: LoadPlan, path: Path, strict: bool) -> list[Notice]:
    # Diffusers and transformers list the keys that their older files have and their models no longer use.
    retired = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    unused = [key for key in placement.unused if not any(re.search(pattern, key) for pattern in retired)]
    warnings = []
    for keys, wording in (
        (placement.missing, "The file lacks {} of the model's tensors, such as {}."),
        (unused, "The model has no place for {} of the file's tensors, such as {}."),
    ):
        if not keys:
            continue
        cause = wording.format(len(keys), keys[0])
        if strict or not placement.tensors:
            remedy = f"{WRONG_MODEL} To load what matches, pass strict=False."
            raise CheckpointError(path, cause, remedy, keys[0].removesuffix(".weight"))
        warnings.append(Notice(cause, WRONG_MODEL))
    return warnings


def _add_unsaved_buffers(
    module: nn.Module, placement: LoadPlan, path: Path, device: torch.device | None, strict: bool
) -> list[Notice]:
    warnings = []
    for key in _empty_unsaved_buffers(module):
        if (value := _rebuild_buffer(module, key)) is not None:
            placement.tensors[key] = LoadedTensor(value.to(device or "cpu"))
            continue
        cause = f"The model's buffer {key} is on the meta device, and checkpoints do not hold it."
        remedy = "Build the model's buffers on a real device, as accelerate.init_empty_weights does."
        if strict:
            raise CheckpointError(path, cause, remedy, key)
        warnings.append(Notice(cause, remedy))
    return warnings


def _note_expanded(layers: list[str]) -> list[Notice]:
    if not layers:
        return []
    message = f"{len(layers)} quantized layers, such as {layers[0]}, are not plain linear layers in this model"
    return [Notice(f"{message}, and were expanded to floats.")]


def _parameter(placed: LoadedTensor, old: torch.Tensor) -> torch.Tensor:
    if isinstance(placed.value, QuantizedTensor):
        return as_parameter(placed.value)
    return nn.Parameter(placed.value, old.requires_grad and not placed.is_quantized)


def _install(module: nn.Module, placement: LoadPlan) -> None:
    """The only step that changes the module. It cannot fail on anything in the file."""
    parameters: dict[int, torch.Tensor] = {}  # By value, so that tied weights stay tied.
    for key, placed in placement.tensors.items():
        owner_name, _, attribute = key.rpartition(".")
        owner, value = module.get_submodule(owner_name), placed.value
        old = owner._parameters.get(attribute)
        if old is not None and id(value) not in parameters:
            parameters[id(value)] = _parameter(placed, old)
        setattr(owner, attribute, parameters.get(id(value), value))
        if attribute == "weight":
            set_corrections(owner, placed.corrections)
            if placed.corrections or placed.is_quantized:
                add_state_hooks(owner)
            if placed.is_integer:
                keep_integer_kernel(owner)
    make_savable(module)
    guard_fusing(module)
    track_calls(module)


def _main_device(placement: LoadPlan) -> torch.device:
    devices = Counter(placed.value.device for placed in placement.tensors.values())
    return devices.most_common(1)[0][0] if devices else torch.device("cpu")


def _empty_unsaved_buffers(module: nn.Module) -> list[str]:
    saved = module.state_dict(keep_vars=True)
    return [key for key, buffer in module.named_buffers(remove_duplicate=False) if buffer.is_meta and key not in saved]


def _rebuild_buffer(module: nn.Module, key: str) -> torch.Tensor | None:
    """The value of a buffer that no file holds, such as RoPE's frequencies, if the model can work it out.

    transformers' models do that in `_init_weights`. It runs on a copy, over two different fills to prove that it wrote.
    """
    *path, attribute = key.split(".")
    lineage = [module.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
    initialize = next(filter(None, (getattr(each, "_init_weights", None) for each in lineage)), None)
    if initialize is None or not all(parameter.is_meta for parameter in lineage[0].parameters()):
        return None
    results = []
    for fill in (0, 1):
        owner = copy.deepcopy(lineage[0])
        setattr(owner, attribute, torch.full_like(getattr(owner, attribute), fill, device="cpu"))
        initialize(owner)
        results.append(getattr(owner, attribute))
    return results[0] if not results[0].is_meta and torch.equal(*results) else None
