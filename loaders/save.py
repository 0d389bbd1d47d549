"""A packed layer as the tensors of a checkpoint."""

import json
from typing import Any

import torch

from ..ops.formats import PER_TENSOR
from ..ops.packed import PackedWeight
from ..ops.scheme import Scheme
from ..ops.tensor.layout import wrap
from .corrections import DOWN, SMOOTHING, Corrections

OWN_FORMAT = "quantloader"
OWN_FORMAT_VERSION = 1
# A tensor of text that makes diffusers' `from_single_file` fail, where it would take codes for weights.
DIFFUSERS_GUARD_KEY = "state_dict"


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


def layer_tensors(prefix: str, weight: PackedWeight, corrections: Corrections | None = None) -> dict[str, torch.Tensor]:
    """`prefix` is the layer's name with its final dot."""
    beside = {} if corrections is None else corrections.stored()
    beside["comfy_quant"] = declaration_tensor(declare(weight, SMOOTHING in beside, DOWN in beside))
    if weight.input_scale is not None:
        beside["input_scale"] = weight.input_scale
    tensors: dict[str, torch.Tensor] = wrap(weight, torch.float32).state_dict(f"{prefix}weight")
    return tensors | {prefix + suffix: tensor for suffix, tensor in beside.items()}
