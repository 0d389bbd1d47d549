"""Reports on models as they are now, where `loaders/report.py` reports on files."""

from __future__ import annotations

import logging
import weakref
from dataclasses import replace

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...ops.layouts import is_packed, unwrap
from ...ops.routing import routes
from ..errors import printable
from ..options import Options
from ..report import LayerReport, Report, float_layer, foreign_layer, packed_layer
from ..spec import Notice

_LEFT_KERNEL = routes.Choice(
    "patched",
    "dequantize, patch, then matmul",
    "a patch on it cannot run as a side branch, so it left its fast kernel",
    fallback=True,
    remedy="Use a plain LoRA with lora_mode=side-branch, or merge the patch into a 16-bit model and convert that.",
)

_loaded: weakref.WeakKeyDictionary[torch.nn.Module, tuple[Report, Options]] = weakref.WeakKeyDictionary()


def _layer_report(name: str, module: torch.nn.Module, weight: torch.Tensor, device: torch.device) -> LayerReport:
    if is_packed(weight):
        packed = unwrap(weight)
        choice = _LEFT_KERNEL if getattr(module, "left_kernel", False) else routes.describe(packed.scheme, device)
        return packed_layer(name, packed.scheme, packed.nbytes, choice)
    if isinstance(weight, QuantizedTensor):
        format = getattr(module, "quant_format", None) or weight._layout_cls
        return foreign_layer(name, format, tuple(weight.shape), weight.nbytes)
    return float_layer(name, tuple(weight.shape), weight.nbytes)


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


def remember(model: torch.nn.Module, loaded: Report, options: Options) -> None:
    """Lets `latest_report` find the model for as long as the host keeps it."""
    _loaded[model] = loaded, options


def warn(model: torch.nn.Module, notice: Notice) -> None:
    """Logs a warning, and adds it to the report of the model or of any part of it."""
    logging.warning("quantloader: %s", printable(f"{notice.message} {notice.remedy}"))
    for module in model.modules():
        if module in _loaded and notice not in _loaded[module][0].warnings:
            _loaded[module][0].warnings.append(notice)


def log_left_kernel(layers: int, how: str) -> None:
    message = "quantloader: %d layers left their fast kernel to be %s. %s"
    logging.warning(message, layers, how, _LEFT_KERNEL.remedy)


def latest_report(path: str, options: Options) -> Report | None:
    """The report of the model last loaded from this file with these options, if the host still holds it."""
    held = [
        (model, loaded) for model, (loaded, used) in list(_loaded.items()) if (loaded.path, used) == (path, options)
    ]
    if not held:
        return None
    latest = held[-1][1]
    # A full checkpoint gives several models that share one report.
    parts = [model_report(model, loaded) for model, loaded in held if loaded is latest]
    return replace(latest, layers=[layer for part in parts for layer in part.layers])
