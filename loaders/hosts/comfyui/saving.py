"""Packed layers for ModelSave and CheckpointSave, with their patches merged in."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.lora
import comfy.model_management
import torch

from ....ops.adapters.merging import merged
from ....ops.layouts import unwrap, wrap
from ...serialize import layer_tensors
from ...spec import Notice
from .. import model_reports
from ..layer import float_weight
from .operations import PackedLinear

_TOLERABLE_NOISE = 0.25  # Rounding error, as a share of the change that the patches make.


def unpatched_weight(patcher: Any, key: str, layer: PackedLinear) -> Any:
    return patcher.backup[key].weight if key in patcher.backup else layer.weight


def _merged_tensors(patcher: Any, layers: dict[str, PackedLinear]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    change = noise = 0.0
    for key, layer in layers.items():
        comfy.model_management.throw_exception_if_processing_interrupted()
        prefix, smoothing = key.removesuffix("weight"), layer.pre_quant_scale
        weight = unwrap(unpatched_weight(patcher, key, layer))
        if layer.bias is not None and not getattr(layer, "comfy_patched_weights", False):
            tensors[f"{prefix}bias"] = patcher.patch_weight_to_device(f"{prefix}bias", return_weight=True).cpu()
        if key in patcher.patches:
            weight = weight.to(patcher.load_device)
            before = float_weight(wrap(weight, torch.float32), smoothing, torch.float32)
            wanted = comfy.lora.calculate_weight(patcher.patches[key], before.clone(), key)
            if wanted.shape != before.shape:  # A control LoRA has widened the layer.
                tensors[key] = wanted.to("cpu", layer.weight.dtype)
                continue
            weight = merged(wanted, weight, smoothing)
            change += (wanted - before).square().sum().item()
            noise += (
                (float_weight(wrap(weight, torch.float32), smoothing, torch.float32) - wanted).square().sum().item()
            )
        tensors |= layer_tensors(prefix, weight.to("cpu"), None if smoothing is None else smoothing.cpu())

    if change and (share := math.sqrt(noise / change)) > _TOLERABLE_NOISE:
        message = (
            "The saved model's format is too coarse to hold its LoRAs or merges well: "
            f"rounding adds noise of {share:.1f} times their own size."
        )
        remedy = "Keep loading the LoRAs separately, or merge them into the 16-bit model with Convert to FP8/NVFP4."
        model_reports.warn(patcher.model, Notice(message, remedy))
    return tensors


@contextmanager
def saving_packed_layers(patcher: Any, layers: dict[str, PackedLinear]) -> Iterator[dict[str, torch.Tensor]]:
    """Gives the tensors to save for these layers. Meanwhile, ComfyUI leaves the layers alone.

    It would otherwise make lazy parameters of an offloaded layer's tensors, and that raises for uint8.
    """
    tensors = _merged_tensors(patcher, layers)
    offloaded: list[Any] = [layer for layer in layers.values() if not getattr(layer, "comfy_patched_weights", False)]
    for layer in offloaded:
        layer.comfy_patched_weights = True
    try:
        yield tensors
    finally:
        for layer in offloaded:
            layer.comfy_patched_weights = False
