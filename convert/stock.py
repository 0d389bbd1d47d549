"""What ComfyUI's own loaders make of a file that we write."""

from __future__ import annotations

import re
from collections.abc import Collection

from ..loaders.quantize.rules import block_place, is_in_block, is_model_input
from ..ops.formats import VARIANTS

# ComfyUI reads the model's sizes off these layers' stored widths, which packing two codes in a byte halves.
_MEASURED_IN_BLOCK = re.compile(r"(?:^|\.)(?:transformer_blocks\.0\.attn2\.to_k|layers\.0\.self_attn\.to_qkv)$")
# It loads these models without their scales and without an error. Each is known by one of its keys.
_SCALES_DROPPED = {
    "text_model.encoder.layers.0.mlp.fc1.weight": "a CLIP text encoder",
    "joint_transformer_blocks.0.attn.add_k_proj.weight": "an AuraFlow with diffusers' names",
    "pos_embed.proj.weight": "an SD3 or PixArt with diffusers' names",
    "noise_refiner.0.attention.norm_k.weight": "a Z-Image with diffusers' names",
    "down_blocks.0.resnets.0.conv1.weight": "a UNet with diffusers' names",
}


def width_is_measured(name: str) -> bool:
    """Whether stock ComfyUI might misjudge the model if this layer were stored as NVFP4."""
    return bool(_MEASURED_IN_BLOCK.search(name)) if is_in_block(name) else is_model_input(name)


def padding_may_mislead(name: str, rows: int, format: str) -> bool:
    """Stock ComfyUI also sizes a model by stored heights, up to its first block's, and would count padded rows."""
    return block_place(name).depth == 0 and rows % (VARIANTS[format].group if format in VARIANTS else 1) != 0


def misread_by_stock(keys: Collection[str]) -> str | None:
    """What kind of model this is, if it is one whose scales stock ComfyUI would drop."""
    return next((kind for key, kind in _SCALES_DROPPED.items() if key in keys), None)
