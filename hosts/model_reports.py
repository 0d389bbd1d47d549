"""Reports on models as they are now, where `loaders/report.py` reports on files."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ..loaders.checkpoint import Notice
from ..loaders.errors import printable
from ..loaders.options import Options
from ..loaders.report import (
    LayerReport,
    Report,
    float_layer,
    held_bytes,
    kitchen_choice,
    kitchen_label,
    kitchen_layer,
    packed_layer,
)
from ..ops.select import selector
from ..ops.select.table import TABLE
from ..ops.tensor.kitchen import is_exact
from ..ops.tensor.layout import is_packed, unwrap
from .layer import PackedLayer

_BY_HAND_REASON = "the model multiplies by this weight itself, so its LoRAs and corrections have to go into it"
_PATCH_REASON = "a patch on it cannot run as a side branch, so it left its fast kernel"
_PATCH_REMEDY = (
    "Use a LoRA, LoKr or DoRA with lora_mode=side-branch, or merge the patch into a 16-bit model and convert that."
)

NoteUse = Callable[[torch.nn.Module, set[str]], None]  # Takes a model that has run, and its patched layers.

_loaded: weakref.WeakKeyDictionary[torch.nn.Module, tuple[Report, Options]] = weakref.WeakKeyDictionary()


def _off_kernel(layer: LayerReport, reason: str, remedy: str) -> LayerReport:
    kernel = "dequantize, patch, then matmul"
    return replace(layer, route="patched", kernel=kernel, reason=reason, fallback=True, remedy=remedy)


def _layer_report(name: str, module: torch.nn.Module, weight: torch.Tensor, device: torch.device) -> LayerReport:
    if not isinstance(weight, QuantizedTensor):
        return float_layer(name, tuple(weight.shape), weight.nbytes, weight.dtype)
    if is_packed(weight):
        packed = unwrap(weight)
        layer = packed_layer(name, packed.scheme, packed.nbytes, selector.describe(packed.scheme, device))
    else:
        # A native model's layer knows both. Elsewhere, the weight does.
        format = getattr(module, "quant_format", None) or kitchen_label(weight)
        reason = getattr(module, "exact_because", "")
        choice = kitchen_choice(device, bool(reason) or is_exact(weight), reason)
        is_rotated = getattr(weight._params, "convrot", False)
        layer = kitchen_layer(name, format, tuple(weight.shape), held_bytes(weight), choice, is_rotated)
    if getattr(module, "left_kernel", False):
        return _off_kernel(layer, _PATCH_REASON, _PATCH_REMEDY)
    if getattr(module, "multiplied_by_hand", False):
        return _off_kernel(layer, _BY_HAND_REASON, "")
    return layer


def model_report(model: torch.nn.Module, loaded: Report) -> Report:
    """`loaded` with the layers that the model really holds, on the kernels and with the LoRAs that they have now."""
    device = torch.device(loaded.device)
    layers = []
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if weight is not None and weight.dim() >= 2:
            layer = _layer_report(name.replace("_orig_mod.", ""), module, weight, device)
            layers.append(replace(layer, lora=getattr(module, "lora_note", "")))
    return replace(loaded, layers=layers)


def note_precise_steps(model: torch.nn.Module, count: int, total: int) -> None:
    """For the report: how many of the last run's steps `precise_steps` came to, of its whole schedule."""
    vars(model)["quantloader_precise_steps"] = count, total


def with_precise_steps(report: Report, options: Options, last_run: tuple[int, int] | None = None) -> Report:
    """Says beside each kernel that rounds its input to 4 bits how many of the first steps go without it."""
    if not options.precise_steps:
        return report
    steps = f"first {options.precise_steps:.0%} of steps precise"
    if last_run is not None:
        steps = f"{last_run[0]} of {last_run[1]} steps precise"
    coarse = {kernel.id for kernel in TABLE if kernel.input_bits < 8}
    layers = [
        replace(each, kernel=f"{each.kernel}, {steps}") if each.route in coarse else each for each in report.layers
    ]
    return replace(report, layers=layers)


def model_bytes(model: torch.nn.Module) -> int:
    """The memory that the model's own tensors take, without any LoRA's."""
    tensors = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        if isinstance(module, PackedLayer) and module.low_rank is not None:
            tensors += module.low_rank.form.tensors
    return sum(held_bytes(each) if isinstance(each, QuantizedTensor) else each.nbytes for each in tensors)


def remember(model: torch.nn.Module, loaded: Report, options: Options) -> None:
    """Lets `latest_report` find the model for as long as the host keeps it."""
    _loaded[model] = loaded, options


def warn(model: torch.nn.Module, notice: Notice, once: bool = False) -> None:
    """Logs a warning, and adds it to the report of the model, of any part of it, or of what it is a part of.

    `once`: for warnings that come again at every step.
    """
    if once and notice in vars(model).setdefault("quantloader_warned", set()):
        return
    if once:
        vars(model)["quantloader_warned"].add(notice)
    logging.warning("quantloader: %s", printable(f"{notice.message} {notice.remedy}"))
    parts = set(model.modules())
    for module, (report, _) in list(_loaded.items()):
        if (module in parts or model in module.children()) and notice not in report.warnings:
            report.warnings.append(notice)


def log_left_kernel(layers: int, how: str) -> None:
    message = "quantloader: %d layers left their fast kernel to be %s. %s"
    logging.warning(message, layers, how, _PATCH_REMEDY)


def layer_names(keys: Iterable[str]) -> set[str]:
    """The layers of these tensors, as a report names them."""
    return {key.rpartition(".")[0].replace("_orig_mod.", "").removeprefix("diffusion_model.") for key in keys}


def current_report(model: torch.nn.Module) -> Report | None:
    """The report of the model, or of the part of it that we loaded. None if another pack has replaced that."""
    part = next((module for module in model.modules() if module in _loaded), None)
    if part is None:
        return None
    loaded, options = _loaded[part]
    return with_precise_steps(model_report(part, loaded), options, vars(part).get("quantloader_precise_steps"))


def latest_report(path: str, options: Options) -> Report | None:
    """The report of the model last loaded from this file with these options, if the host still holds it."""
    held = [
        (model, loaded) for model, (loaded, used) in list(_loaded.items()) if (loaded.path, used) == (path, options)
    ]
    if not held:
        return None
    latest = held[-1][1]
    # A full checkpoint gives several models that share one report.
    layers = []
    for model, loaded in held:
        if loaded is latest and (report := current_report(model)):
            layers += report.layers
    return replace(latest, layers=layers)
