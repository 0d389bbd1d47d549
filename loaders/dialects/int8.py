"""INT8 codes beside a scale, in a layer that is not declared as one of ComfyUI's formats.

ComfyUI-INT8-Fast, LightX2V and compressed-tensors have a scale for each row. The first gives a rotation in a marker
with no format, and the second in a `convrot_groupsize` tensor. convert_to_quant and TurboDiffusion have one for each
tile, and TurboDiffusion calls its codes `int8_weight`.
"""

from __future__ import annotations

import torch

from ..evidence.rotation import refuse_lost_rotation
from ..evidence.tiles import Scaled
from ..files.config import COMPRESSED_TENSORS
from ..stored.int8 import int8_spec, is_on, scales_rows
from ..stored.layer import INTEGER, Dialect, Specs, StoredFile, StoredLayer
from .scaled import SCALE_KEYS, declared_tile, scaled_specs

_TILES_LABEL = "int8_blockwise"
_TURBO_CODES, _TURBO_TILE = "int8_weight", (128, 128)
_ROTATION = "convrot_groupsize"


def claims(layer: StoredLayer) -> bool:
    codes = layer.parts.get("weight") or layer.parts.get(_TURBO_CODES)
    if codes is None or codes.dtype != torch.int8 or layer.format not in ("", _TILES_LABEL):
        return False
    return _TURBO_CODES in layer.parts or any(key in layer.parts for key in SCALE_KEYS)


def _take_scaled(layer: StoredLayer) -> Scaled:
    layer.take("input_scale", "scale_input")  # INT8 kernels scale each token by itself.
    if codes := layer.take(_TURBO_CODES):
        return Scaled(layer, codes, layer.need("scale", "weight_scale"), _TURBO_TILE)
    return Scaled(layer, layer.need("weight"), layer.need(*SCALE_KEYS), declared_tile(layer))


def _take_rotation(layer: StoredLayer) -> object:
    """The declared size of the rotation, with 1 for none. None if nothing speaks of one."""
    fields = layer.fields
    sizes = []
    if "convrot" in fields:
        sizes.append(fields.get(_ROTATION, 256) if is_on(layer, "convrot") else 1)
    layer.declaration = {name: value for name, value in fields.items() if name not in ("convrot", _ROTATION, "params")}
    if entry := layer.take(_ROTATION):
        if entry.numel != 1 or entry.dtype not in (torch.int16, torch.int32, torch.int64):
            raise layer.error(f"Its {_ROTATION} is not one whole number.")
        sizes.append(int(layer.tensor(entry).item()))
    if sizes[1:] and sizes[0] != sizes[1]:
        raise layer.error(f"Its declaration and its {_ROTATION} tensor disagree on its rotation.")
    return sizes[0] if sizes else None


def _producer(item: Scaled) -> str:
    if item.codes.key.endswith(_TURBO_CODES):
        return "TurboDiffusion"
    if item.layer.format:
        return "convert_to_quant"
    if _ROTATION in item.layer.parts:
        return "LightX2V"
    return COMPRESSED_TENSORS if item.layer.source.sidecar.names(COMPRESSED_TENSORS) else "scaled INT8"


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.evidence.append("INT8 weights are multiplied by their scale, whose shape gives each layer's blocks.")
    undeclared, others = [], []
    for layer in layers:
        item = _take_scaled(layer)
        source.producers[_producer(item)] += 1
        rotation, by_row = _take_rotation(layer), scales_rows(item.codes, item.scale)
        if rotation is None and by_row:
            undeclared.append(item.codes)
        if rotation not in (None, 1):
            yield layer, int8_spec(layer, item.codes, item.scale, rotation)
        elif by_row and "pre_quant_scale" not in layer.parts:
            yield layer, int8_spec(layer, item.codes, item.scale)
        else:
            others.append(item)
    refuse_lost_rotation(undeclared, source)
    yield from scaled_specs(others, source)


DIALECT = Dialect(
    claims, read, code_keys=("weight", _TURBO_CODES), labels={_TILES_LABEL: INTEGER}, fields=("per_row", "per_channel")
)
