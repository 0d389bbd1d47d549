"""A packed layer as the tensors of a checkpoint."""

import json
from typing import Any

import torch

from ..ops.formats import PER_TENSOR
from ..ops.layouts import wrap
from ..ops.packed import PackedWeight
from ..ops.scheme import Scheme

OWN_FORMAT = "quantloader"
OWN_FORMAT_VERSION = 1


def declaration_tensor(declaration: dict[str, Any]) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(declaration), "utf-8"), dtype=torch.uint8).clone()


def stock_reads(scheme: Scheme, smoothed: bool) -> bool:
    """ComfyUI knows only per-tensor scales, and ignores a `smoothed` layer's `pre_quant_scale` unless it is NVFP4."""
    known = scheme.codes in scheme.traits.comfy_labels and scheme.block == PER_TENSOR
    return known and (scheme.layout == "nvfp4" or not smoothed)


def _flags(scheme: Scheme) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    if scheme.full_precision:
        flags["full_precision_matrix_mult"] = True
    if scheme.activations != "auto":
        flags["activations"] = scheme.activations  # Our own field, which ComfyUI ignores.
    return flags


def own_declaration(scheme: Scheme) -> dict[str, Any]:
    declaration: dict[str, Any] = {"format": OWN_FORMAT, "version": OWN_FORMAT_VERSION}
    return declaration | {"layout": scheme.layout, "block": list(scheme.block)} | _flags(scheme)


def declare(weight: PackedWeight, smoothed: bool = False) -> dict[str, Any]:
    """The layer's `comfy_quant`: ComfyUI's own where that reads it right, else ours, which ComfyUI refuses."""
    scheme = weight.scheme
    declaration = own_declaration(scheme)
    if stock_reads(scheme, smoothed):
        declaration = {"format": scheme.traits.comfy_labels[scheme.codes]} | _flags(scheme)
    if weight.padded_shape != scheme.shape:
        declaration["orig_shape"] = list(scheme.shape)
    return declaration


def layer_tensors(
    prefix: str, weight: PackedWeight, pre_quant_scale: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    """`prefix` is the layer's name with its final dot."""
    tensors: dict[str, torch.Tensor] = wrap(weight, torch.float32).state_dict(f"{prefix}weight")
    tensors[f"{prefix}comfy_quant"] = declaration_tensor(declare(weight, pre_quant_scale is not None))
    if weight.input_scale is not None:
        tensors[f"{prefix}input_scale"] = weight.input_scale
    if pre_quant_scale is not None:
        tensors[f"{prefix}pre_quant_scale"] = pre_quant_scale
    return tensors
