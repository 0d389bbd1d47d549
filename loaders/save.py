"""A packed layer as the tensors of a checkpoint."""

import json
from typing import Any

import torch

from ..ops.formats import PER_TENSOR
from ..ops.packed import PackedWeight
from ..ops.scheme import Scheme
from ..ops.tensor.layout import wrap

OWN_FORMAT = "quantloader"
OWN_FORMAT_VERSION = 1
# A tensor of text that makes diffusers' `from_single_file` fail, where it would take codes for weights.
DIFFUSERS_GUARD_KEY = "state_dict"
LOW_RANK_KEYS = ("svdquant_lora_a", "svdquant_lora_b")


def declaration_tensor(declaration: dict[str, Any]) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(declaration), "utf-8"), dtype=torch.uint8).clone()


def stock_reads(scheme: Scheme, smoothed: bool) -> bool:
    """ComfyUI knows only per-tensor scales, and ignores a `smoothed` layer's `pre_quant_scale` unless it is NVFP4."""
    known = scheme.codes in scheme.format.comfy_labels and scheme.block == PER_TENSOR
    return known and (scheme.format_name == "nvfp4" or not smoothed)


def _flags(scheme: Scheme) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    if scheme.full_precision:
        flags["full_precision_matrix_mult"] = True
    if scheme.own_activations != "auto":
        flags["activations"] = scheme.own_activations  # Our own field, which ComfyUI ignores.
    return flags


def own_declaration(scheme: Scheme) -> dict[str, Any]:
    declaration: dict[str, Any] = {"format": OWN_FORMAT, "version": OWN_FORMAT_VERSION}
    return declaration | {"layout": scheme.format_name, "block": list(scheme.block)} | _flags(scheme)


def declare(weight: PackedWeight, smoothed: bool = False, has_low_rank: bool = False) -> dict[str, Any]:
    """The layer's `comfy_quant`: ComfyUI's own where that reads it right, else ours, which ComfyUI refuses."""
    scheme = weight.scheme
    declaration = own_declaration(scheme)
    if stock_reads(scheme, smoothed) and not has_low_rank:
        declaration = {"format": scheme.format.comfy_labels[scheme.codes]} | _flags(scheme)
    if weight.padded_shape != scheme.shape:
        declaration["orig_shape"] = list(scheme.shape)
    return declaration


def _unsmoothed(down: torch.Tensor, pre_quant_scale: torch.Tensor | None) -> torch.Tensor:
    """In a file, the low-rank term acts on the smoothed input."""
    if pre_quant_scale is None:
        return down
    smoothing = pre_quant_scale.to(down.device, torch.float32)[: down.shape[1]]
    return torch.where(smoothing == 0, 0, down / smoothing).to(down.dtype)


def layer_tensors(
    prefix: str,
    weight: PackedWeight,
    pre_quant_scale: torch.Tensor | None = None,
    low_rank: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> dict[str, torch.Tensor]:
    """`prefix` is the layer's name with its final dot. `low_rank` is what `LowRankSpec.load` gives."""
    tensors: dict[str, torch.Tensor] = wrap(weight, torch.float32).state_dict(f"{prefix}weight")
    declaration = declare(weight, pre_quant_scale is not None, low_rank is not None)
    tensors[f"{prefix}comfy_quant"] = declaration_tensor(declaration)
    if weight.input_scale is not None:
        tensors[f"{prefix}input_scale"] = weight.input_scale
    if pre_quant_scale is not None:
        tensors[f"{prefix}pre_quant_scale"] = pre_quant_scale
    if low_rank is not None:
        factors = _unsmoothed(low_rank[0], pre_quant_scale), low_rank[1]
        tensors |= {prefix + key: factor.contiguous() for key, factor in zip(LOW_RANK_KEYS, factors, strict=True)}
    return tensors
