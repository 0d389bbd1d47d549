"""Quantized layers for ModelSave and CheckpointSave, with their patches merged in."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.lora
import comfy.model_management
import torch

from ...loaders.checkpoint import Notice
from ...ops.lora.forms import LowRank
from ...ops.lora.stack import Stack
from .. import model_reports
from . import internals
from .adapters import Patch, as_adapter
from .storage import QuantizedModule

_TOLERABLE_NOISE = 0.25  # Rounding error, as a share of the change that the patches make.


def _unpatched_weight(patcher: Any, key: str, module: QuantizedModule) -> Any:
    return patcher.backup[key].weight if key in patcher.backup else module.weight


def patched_values(patcher: Any, key: str, module: QuantizedModule) -> torch.Tensor:
    weight = _unpatched_weight(patcher, key, module).to(patcher.load_device)
    return comfy.lora.calculate_weight(patcher.patches[key], module.values(weight, torch.float32), key)


def without_scales(state: dict[str, torch.Tensor], modules: dict[str, QuantizedModule]) -> dict[str, torch.Tensor]:
    stored = {name for key, each in modules.items() for name in each.state_dict(prefix=key.removesuffix("weight"))}
    return {name: value for name, value in state.items() if name not in stored or name.endswith((".weight", ".bias"))}


def _term_with_loras(module: QuantizedModule, patches: list[Patch]) -> LowRank | None:
    """A layer that has a low-rank term anyway takes LoRAs into it, with no rounding. None for other patches."""
    adapters = [module.low_rank, *map(as_adapter, patches)]
    plain = [each for each in adapters if each is not None and each.magnitude is None and each.form.stacked_rank]
    if len(plain) < len(adapters):
        return None
    branch = Stack(plain, module.built_shape, torch.device("cpu"), torch.float32).branch
    assert branch is not None
    rank = sum(each.form.stacked_rank for each in plain)
    return LowRank(branch.up[:rank].t(), (branch.down * branch.gains).t()[:rank])


def _merged_tensors(patcher: Any, modules: dict[str, QuantizedModule]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    change = noise = 0.0
    for key, module in modules.items():
        comfy.model_management.throw_exception_if_processing_interrupted()
        prefix, weight = key.removesuffix("weight"), _unpatched_weight(patcher, key, module)
        if module.bias is not None and not internals.is_resident(module):
            tensors[f"{prefix}bias"] = patcher.patch_weight_to_device(f"{prefix}bias", return_weight=True).cpu()
        low_rank = _term_with_loras(module, patcher.patches.get(key, []))
        if key in patcher.patches and low_rank is None:
            weight, wanted = weight.to(patcher.load_device), patched_values(patcher, key, module)
            if wanted.shape != weight.shape:  # A control LoRA has widened the layer.
                weight = wanted.to(weight.dtype)
            else:
                change += (wanted - module.values(weight, torch.float32)).square().sum().item()
                weight = module.requantize(wanted, weight)
                noise += (wanted - module.values(weight, torch.float32)).square().sum().item()
        stored = module.stored_as(prefix, weight.to("cpu"), low_rank)
        tensors |= {name: tensor.cpu() for name, tensor in stored.items()}

    if change and (share := math.sqrt(noise / change)) > _TOLERABLE_NOISE:
        message = (
            "The saved model's format is too coarse to hold its LoRAs or merges well: "
            f"rounding adds noise of {share:.1f} times their own size."
        )
        remedy = "Keep loading the LoRAs separately, or merge them into the 16-bit model with Convert to FP8/NVFP4."
        model_reports.warn(patcher.model, Notice(message, remedy))
    return tensors


@contextmanager
def saving_quantized_modules(patcher: Any, modules: dict[str, QuantizedModule]) -> Iterator[dict[str, torch.Tensor]]:
    """Gives the tensors to save for these modules. Meanwhile, ComfyUI leaves them alone.

    It would otherwise make lazy parameters of an offloaded layer's tensors, and that raises for uint8.
    """
    tensors = _merged_tensors(patcher, modules)
    offloaded = [module for module in modules.values() if not internals.is_resident(module)]
    for module in offloaded:
        internals.set_resident(module, True)
    try:
        yield tensors
    finally:
        for module in offloaded:
            internals.set_resident(module, False)
