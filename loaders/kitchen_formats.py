"""ComfyUI's formats that stay in comfy-kitchen's own layouts, and how their tensors become a layout's parameters."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from ..ops.formats import CODE_TYPES, FORMATS, Format


@dataclass(frozen=True)
class KitchenFormat:
    layout: str
    bits: int
    scales: dict[str, str]  # The suffix of the tensor behind each parameter.
    optional: dict[str, str] = field(default_factory=dict)  # Likewise.
    settings: dict[str, Any] = field(default_factory=dict)  # The parameters that a declaration gives, with defaults.
    byte_scales: torch.dtype | None = None  # What scales that are stored as uint8 really are.


def _grouped_integers(bits: int) -> KitchenFormat:
    return KitchenFormat(
        "AsymW4A8Int8Layout",
        bits,
        scales={"scale": "weight_s_rel", "s_channel": "weight_s_channel"},
        optional={"codebook": "weight_codebook", "correction": "weight_correction"},
        settings={"group_size": 16, "convrot_groupsize": 256},
        byte_scales=torch.float8_e4m3fn,
    )


INT8_LABEL, AWQ_LABEL = "int8_tensorwise", "awq_w4a16"
INTEGER_FORMATS = {
    INT8_LABEL: KitchenFormat(
        "TensorWiseINT8Layout", 8, {"scale": "weight_scale"}, settings={"convrot": False, "convrot_groupsize": 256}
    ),
    "convrot_w4a4": KitchenFormat(
        "TensorCoreConvRotW4A4Layout",
        4,
        {"scale": "weight_scale"},
        settings={"convrot_groupsize": 256, "linear_dtype": "int4"},
    ),
    "asym_w4a8_int8": _grouped_integers(4),
    "w6a8_int8": _grouped_integers(6),
    AWQ_LABEL: KitchenFormat(
        "TensorCoreAWQW4A16Layout", 4, {"scale": "weight_scale", "zeros": "weight_zeros"}, settings={"group_size": 64}
    ),
}


def _bank_format(format: Format) -> KitchenFormat:
    scales, byte_scales = {"scale": "weight_scale"}, None
    if format.is_grouped:
        byte_scales = CODE_TYPES[format.scale_codes].dtype or getattr(torch, "float8_e8m0fnu", None)
        if format.stores_float_scale:
            scales = {"scale": "weight_scale_2", "block_scale": "weight_scale"}
    return KitchenFormat(format.kitchen_layout, CODE_TYPES[format.codes].bits, scales, byte_scales=byte_scales)


def kitchen_format(label: str) -> KitchenFormat | None:
    """For an integer format, or for a bank of experts in one of ours."""
    for format in FORMATS.values():
        if label in format.comfy_labels.values():
            return _bank_format(format)
    return INTEGER_FORMATS.get(label)


def format_title(label: str, is_rotated: bool) -> str:
    """What the `quantize` option calls one of ComfyUI's formats, or else ComfyUI's own label."""
    if label == INT8_LABEL and is_rotated:
        return "int8-convrot"
    return {"asym_w4a8_int8": "w4a8", "w6a8_int8": "w6a8"}.get(label, label)


def label_of(layout: str, bits: int) -> str:
    """ComfyUI's name for what a kitchen layout holds, or else the layout's own."""
    labels = [label for label, format in INTEGER_FORMATS.items() if format.layout == layout]
    for format in FORMATS.values():
        if format.kitchen_layout == layout:
            labels += format.comfy_labels.values()
    same_width = [label for label in labels if label in INTEGER_FORMATS and INTEGER_FORMATS[label].bits == bits]
    return next(iter(same_width or labels), layout)
