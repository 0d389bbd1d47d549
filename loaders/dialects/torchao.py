"""torchao's safetensors export: `_weight_qdata` and `_weight_scale`, described by a header entry for each tensor."""

from __future__ import annotations

from typing import Any

import torch

from ..errors import shortened
from ..evidence.scale_order import order_of, tested_order
from ..evidence.tiles import Scaled
from ..files.header import Entry, parse_json, whole_numbers
from ..stored.grouped import Grouped, codes_per_byte, formats_held
from ..stored.layer import Dialect, Specs, StoredFile, StoredLayer
from ..stored.specs import matrix_shape, one
from .scaled import scaled_specs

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
    files = layer.source.files
    text = files.metadata.get(f"{layer.name}.weight")
    if text is None:  # A tool that saves the tensors again drops the header.
        return {}
    entry = parse_json(text, files.path, "Its torchao header entry", layer.name)
    if not isinstance(entry, dict) or not isinstance(entry.get("_data"), dict):
        raise layer.error("Its torchao header entry is damaged.")
    if entry.get("_type") not in _TYPES:
        raise layer.error(f"It is a torchao {shortened(str(entry.get('_type')))}.", _OTHER_VERSION)
    names = entry.get("_tensor_data_names")
    for name in names if isinstance(names, list) else ():
        if f"_weight_{name}" not in layer.parts:
            raise layer.error(f"This layer's _weight_{shortened(str(name))} is missing.")
    return entry["_data"]


def _grouped(layer: StoredLayer, codes: Entry, scales: Entry) -> Grouped:
    matrix_shape(layer, codes)
    outer = layer.take("_weight_per_tensor_scale")
    # Here bytes always hold several codes, and byte scales are always exponents.
    formats = [
        format
        for format in formats_held(codes, scales, outer is not None)
        if (codes_per_byte(format) > 1) == (codes.dtype == torch.uint8) and format.stores_float_scale == scales.is_fp8
    ]
    if not formats:
        raise layer.error("It is in one of torchao's MXFP4, MXFP6 or integer formats.", _OTHER_VERSION)
    scale = layer.scalar(outer) if outer else one
    return Grouped(layer, formats[0], codes, scales, scale, layer.input_scale("_weight_act_per_tensor_scale"))


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["torchao"] += len(layers)
    source.evidence.append("_weight_qdata is torchao's export, which records each layer's block size and scale order.")
    scaled = []
    by_order: dict[bool, list[Grouped]] = {}
    for layer in layers:
        attributes = _attributes(layer)
        codes, scales = layer.need("_weight_qdata"), layer.need("_weight_scale")
        if not codes.is_fp8 and codes.dtype != torch.uint8:
            raise layer.error("It is in one of torchao's integer formats.", _OTHER_VERSION)
        if codes.dtype == torch.uint8 or scales.dtype == torch.uint8:
            item, declared = _grouped(layer, codes, scales), attributes.get("is_swizzled_scales")
            by_order.setdefault(declared if isinstance(declared, bool) else item.is_tiled, []).append(item)
        else:
            size = attributes.get("block_size")
            tile = (size[0], size[1]) if whole_numbers(size, 1) and len(size) == 2 else None
            scaled.append(Scaled(layer, codes, scales, tile))
    yield from scaled_specs(scaled, source)
    for expected, items in by_order.items():
        swizzled = tested_order(items, source, expected, "torchao's export")
        for item in items:
            yield item.layer, item.spec(swizzled=order_of(item, swizzled), low_first=True)


DIALECT = Dialect(
    claims,
    read,
    code_keys=("_weight_qdata",),
    scale_keys=("_weight_scale", "_weight_per_tensor_scale"),
    methods=("torchao",),
    settings=("quant_type", "quant_type_kwargs", "include_input_output_embeddings", "untie_embedding_weights"),
    header_keys=header_keys,
)
