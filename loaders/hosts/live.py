"""Reports on models as they are now, where `loaders/report.py` reports on files."""

from __future__ import annotations

import weakref
from dataclasses import replace

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...ops import routes
from ...ops.layouts import is_packed, unwrap
from ..options import Options
from ..report import LayerReport, Report, float_layer, foreign_layer, packed_layer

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
        return packed_layer(name, packed.scheme, packed.nbytes, choice, getattr(module, "lora_note", ""))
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
            layers.append(_layer_report(name.replace("_orig_mod.", ""), module, weight, device))
    return replace(loaded, layers=layers)


def remember(model: torch.nn.Module, loaded: Report, options: Options) -> None:
    """Lets `latest_report` find the model for as long as the host keeps it."""
    _loaded[model] = loaded, options


def latest_report(path: str, options: Options) -> Report | None:
    """The report of the model last loaded from this file with these options, if the host still holds it."""
    for model, (loaded, loaded_options) in reversed(list(_loaded.items())):
        if loaded.path == path and loaded_options == options:
            return model_report(model, loaded)
    return None
