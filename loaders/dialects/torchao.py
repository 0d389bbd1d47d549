"""torchao's safetensors export: `_weight_qdata` and `_weight_scale`, described by a header entry for each tensor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import torch

from ...ops.formats import FORMATS
from ...ops.swizzle import swizzled_shape
from ..errors import shortened
from ..evidence.scale_order import find_order
from ..evidence.tiles import Scaled
from ..files.header import Entry, parse_json, whole_numbers
from ..reading.canonical import Grouped, matrix_shape
from ..reading.stored import Specs, StoredFile, StoredLayer
from ..spec import LayerSpec
from .scaled_fp8 import fp8_specs

_TYPES = ("Float8Tensor", "MXTensor", "NVFP4Tensor")
_OTHER_VERSION = "Use an FP8 or NVFP4 version of the model."


def claims(layer: StoredLayer) -> bool:
    return "_weight_qdata" in layer.parts


def header_keys(metadata: dict[str, str]) -> set[str]:
    """The entries that torchao adds to a header."""
    if "tensor_names" not in metadata:
        return set()
    return {"tensor_names", *(key for key, value in metadata.items() if value.startswith('{"_type"'))}


def _attributes(layer: StoredLayer) -> dict[str, Any]:
    checkpoint = layer.source.checkpoint
    text = checkpoint.metadata.get(f"{layer.name}.weight")
    if text is None:  # A tool that saves the tensors again drops the header.
        return {}
    entry = parse_json(text, checkpoint.path, "Its torchao header entry", layer.name)
    if not isinstance(entry, dict) or not isinstance(entry.get("_data"), dict):
        raise layer.error("Its torchao header entry is damaged.")
    if entry.get("_type") not in _TYPES:
        raise layer.error(f"It is a torchao {shortened(str(entry.get('_type')))}.", _OTHER_VERSION)
    names = entry.get("_tensor_data_names")
    for name in names if isinstance(names, list) else ():
        if f"_weight_{name}" not in layer.parts:
            raise layer.error(f"This layer's _weight_{shortened(str(name))} is missing.")
    return entry["_data"]


def _grouped(layer: StoredLayer, codes: Entry, scales: Entry, swizzled: Any) -> LayerSpec:
    nvfp4 = codes.dtype == torch.uint8
    if nvfp4 and not scales.is_fp8:
        raise layer.error("It is in one of torchao's MXFP4, MXFP6 or integer formats.", _OTHER_VERSION)
    rows, width = matrix_shape(layer, codes)
    layout: Literal["mxfp8", "nvfp4"] = "nvfp4" if nvfp4 else "mxfp8"
    linear = rows, -(-width * (1 + nvfp4) // FORMATS[layout].group)
    padded = swizzled_shape(*linear)
    # torchao gives swizzled scales the shape of their 32 by 16 byte tiles, or leaves them flat.
    tiled = scales.shape in ((padded[0] // 4, padded[1] * 4), (padded[0] * padded[1],))
    item = Grouped(layer, layout, codes, scales, grid=padded if tiled else ())
    if outer := layer.take("_weight_per_tensor_scale"):
        if not nvfp4:
            raise layer.error("It has a per-tensor scale, which MXFP8 does not use.")
        item = replace(item, scale=layer.scalar(outer))
    item = replace(item, input_scale=layer.input_scale("_weight_act_per_tensor_scale"))
    if not isinstance(swizzled, bool):
        swizzled = tiled or bool(find_order([item])[0])
    return item.spec(swizzled=swizzled, low_first=True)


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["torchao"] += len(layers)
    source.evidence.append("_weight_qdata is torchao's export, which records each layer's block size and scale order.")
    scaled = []
    for layer in layers:
        attributes = _attributes(layer)
        codes, scales = layer.need("_weight_qdata"), layer.need("_weight_scale")
        if not codes.is_fp8 and codes.dtype != torch.uint8:
            raise layer.error("It is in one of torchao's integer formats.", _OTHER_VERSION)
        if codes.dtype == torch.uint8 or scales.dtype == torch.uint8:
            yield layer, _grouped(layer, codes, scales, attributes.get("is_swizzled_scales"))
        else:
            size = attributes.get("block_size")
            tile = (size[0], size[1]) if whole_numbers(size, 1) and len(size) == 2 else None
            scaled.append(Scaled(layer, codes, scales, tile))
    yield from fp8_specs(scaled, source)
