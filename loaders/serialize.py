"""A packed layer as the tensors of a checkpoint."""

import json
from typing import Any

import torch

from ..ops.layouts import wrap
from ..ops.packed import PackedWeight
from ..ops.scheme import PER_TENSOR

OWN_FORMAT = "quantloader"
OWN_FORMAT_VERSION = 1

_COMFY_FORMATS = {
    ("fp8", "e4m3"): "float8_e4m3fn",
    ("fp8", "e5m2"): "float8_e5m2",
    ("mxfp8", "e4m3"): "mxfp8",
    ("nvfp4", "e2m1"): "nvfp4",
}


def declaration_tensor(declaration: dict[str, Any]) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(declaration), "utf-8"), dtype=torch.uint8).clone()


def declare(weight: PackedWeight, smoothed: bool = False) -> dict[str, Any]:
    """The layer's `comfy_quant`: ComfyUI's own where that reads it right, else ours, which ComfyUI refuses.

    ComfyUI knows only per-tensor scales, and ignores the `pre_quant_scale` of a `smoothed` layer unless it is NVFP4.
    """
    scheme = weight.scheme
    comfy_format = _COMFY_FORMATS.get((scheme.layout, scheme.codes))
    declaration: dict[str, Any]
    if comfy_format and scheme.block == PER_TENSOR and (scheme.layout == "nvfp4" or not smoothed):
        declaration = {"format": comfy_format}
    else:
        declaration = {"format": OWN_FORMAT, "version": OWN_FORMAT_VERSION}
        declaration |= {"layout": scheme.layout, "block": list(scheme.block)}
    if weight.padded_shape != scheme.shape:
        declaration["orig_shape"] = list(scheme.shape)
    if scheme.full_precision:
        declaration["full_precision_matrix_mult"] = True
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
