"""ComfyUI's three kinds of marker: `comfy_quant` tensors, the header's table of layers, and `scaled_fp8`."""

from __future__ import annotations

from typing import Any

import torch

from ..errors import CheckpointError, list_briefly, shortened
from ..files.header import ASK_AUTHOR, parse_json
from ..reading.stored import StoredFile, StoredLayer
from ..serialize import OWN_FORMAT

LAYER_TABLE_KEY = "_quantization_metadata"
MAX_DECLARATION_BYTES = 1 << 16

INTEGER_FORMATS = ("int8_tensorwise", "convrot_w4a4", "asym_w4a8_int8")
_MODELOPT_FP8 = ("fp8", "fp8_per_channel_per_token", "fp8_pc_pt", "fp8_pb_wo", "fp8_pb_real")
_MODELOPT_NVFP4 = ("nvfp4_awq", "w4a16_nvfp4")
MODELOPT_FORMATS = (*_MODELOPT_FP8, *_MODELOPT_NVFP4, "mixed_precision")  # Labels that no one else writes.
FP8_FORMATS = (
    *(f"float8_{codes}{kind}" for codes in ("e4m3fn", "e5m2") for kind in ("", "_rowwise", "_blockwise", "_block3d")),
    *_MODELOPT_FP8,
)
MXFP8_FORMATS = ("mxfp8", "hybrid_mxfp8")
NVFP4_FORMATS = ("nvfp4", *_MODELOPT_NVFP4)
FLOAT_FORMATS = {*FP8_FORMATS, *MXFP8_FORMATS, *NVFP4_FORMATS, *MODELOPT_FORMATS, OWN_FORMAT}

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "model.", "net.")


def _declaration(layer: StoredLayer, value: Any) -> dict[str, Any]:
    declaration = {"format": value} if isinstance(value, str) else value
    if not isinstance(declaration, dict) or not isinstance(declaration.get("format"), str) or not declaration["format"]:
        raise layer.error(f"Its declaration, {shortened(str(value))}, names no format.")
    return declaration


def _read_tensors(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    marked = [(layer, layer.parts.pop("comfy_quant")) for layer in layers.values() if "comfy_quant" in layer.parts]
    for layer, entry in marked:
        if entry.dtype != torch.uint8 or entry.nbytes > MAX_DECLARATION_BYTES:
            raise layer.error(f"Its comfy_quant is not text of at most {MAX_DECLARATION_BYTES >> 10} KiB.")
    texts = source.checkpoint.read_bytes([entry for _, entry in marked], MAX_DECLARATION_BYTES)
    for (layer, _), text in zip(marked, texts, strict=True):
        value = parse_json(text, source.checkpoint.path, "Its comfy_quant", layer.name)
        layer.declaration, layer.declared_by = _declaration(layer, value), "comfy_quant"
    if marked:
        source.evidence.append(f"comfy_quant tensors declare {len(marked)} of its layers.")


def _header_table(source: StoredFile) -> dict[str, Any]:
    path, table = source.checkpoint.path, {}
    for text in dict.fromkeys(
        shard[LAYER_TABLE_KEY] for shard in source.checkpoint.shard_metadata if LAYER_TABLE_KEY in shard
    ):
        content = parse_json(text, path, f"The header's {LAYER_TABLE_KEY}")
        if not isinstance(content, dict) or not isinstance(content.get("layers"), dict):
            raise CheckpointError(path, f"The header's {LAYER_TABLE_KEY} has no table of layers.", ASK_AUTHOR)
        table.update(content["layers"])
    return table


def _contradicts(format: str, layer: StoredLayer) -> bool:
    """Whether a known format is not what the layer's tensors hold."""
    weight, scale = layer.parts["weight"], layer.parts.get("weight_scale")
    if format in INTEGER_FORMATS:
        return weight.dtype != torch.int8
    held: tuple[str, ...] = FP8_FORMATS
    if weight.dtype == torch.int8:
        held = INTEGER_FORMATS
    elif "weight_scale_2" in layer.parts:
        held = NVFP4_FORMATS
    elif scale is not None and scale.dtype == torch.uint8:
        held = MXFP8_FORMATS
    return format in FLOAT_FORMATS and format not in held


def _read_header(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    declared, stale = 0, []
    for name, value in _header_table(source).items():
        names = [name, *(prefix + name for prefix in _PREFIXES), *(name.removeprefix(prefix) for prefix in _PREFIXES)]
        layer = next((layers[each] for each in names if each in layers and "weight" in layers[each].parts), None)
        if layer is None:
            stale.append(name)
            continue
        declaration = _declaration(layer, value)
        # The header outranks a comfy_quant tensor, as in ComfyUI. But converters copy their source's header.
        if layer.format == OWN_FORMAT or (layer.declaration and _contradicts(declaration["format"], layer)):
            stale.append(name)
            continue
        kept = layer.declaration if layer.format == declaration["format"] else {}
        layer.declaration = {key: kept[key] for key in ("orig_shape", "group_size") if key in kept} | declaration
        layer.declared_by = layer.declared_by or "header"
        declared += 1
    if declared:
        source.evidence.append(f"The header's {LAYER_TABLE_KEY} declares {declared} of its layers.")
    if stale:
        source.evidence.append(
            f"The header's entry for {list_briefly(stale)} does not describe these tensors, and is not used."
        )


def _read_legacy_markers(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    markers = {name: layer.parts.pop("scaled_fp8") for name, layer in layers.items() if "scaled_fp8" in layer.parts}
    if not markers:
        return
    for prefix, layer in layers.items():
        while prefix and prefix not in markers:
            prefix = prefix.rpartition(".")[0]
        layer.marker = markers.get(prefix)
    for marker in list(markers.values())[:8]:
        request = ", and its two elements ask for unquantized activations" * (marker.numel == 2)
        source.evidence.append(f"It has the marker {shortened(marker.key)}{request}.")


def read_declarations(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    """Takes the markers out of `layers`, and gives each layer what they say about it."""
    _read_tensors(source, layers)
    _read_header(source, layers)
    _read_legacy_markers(source, layers)
    known = {"", *FLOAT_FORMATS, *INTEGER_FORMATS, *source.host_formats}
    for layer in layers.values():
        if layer.format not in known:
            remedy = "Update the pack and ComfyUI, or use an FP8 or NVFP4 version of the model."
            raise layer.error(f'Its format, "{shortened(layer.format)}", is unknown.', remedy)
        if layer.format in FLOAT_FORMATS and layer.declaration.get("convrot"):
            cause = "Its weights were rotated (convrot), which can be undone only for ComfyUI's integer formats."
            raise layer.error(cause, "Use a version that was quantized without rotation.")
