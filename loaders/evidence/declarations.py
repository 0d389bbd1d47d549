"""ComfyUI's three kinds of marker: `comfy_quant` tensors, the header's table of layers, and `scaled_fp8`."""

from __future__ import annotations

from typing import Any

import torch

from ...ops.formats import FP8
from ..errors import CheckpointError, list_briefly, shortened
from ..files.config import LAYER_TABLE_KEY
from ..files.header import ASK_AUTHOR, DOWNLOAD_AGAIN, parse_json
from ..kitchen_formats import INTEGER_FORMATS
from ..save import OWN_FORMAT
from ..stored.grouped import usual_format
from ..stored.layer import ANY_FORMAT, INTEGER, StoredFile, StoredLayer, flat_fields

MAX_DECLARATION_BYTES = 1 << 16

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "model.", "net.", "transformer.")
# The fields that say what the bytes mean. Two declarations of one layer must not differ in them.
_LAYOUT_FIELDS = ("convrot", "convrot_groupsize", "group_size")
_PACKED_FIELDS = {"convrot_groupsize", "quant_group_size", "linear_dtype", "bits"}  # Of integers that share a byte.


def _is_float(layer: StoredLayer) -> bool:
    """Such a layer reads the same whatever its marker says."""
    return layer.codes is not None and layer.codes.is_float and layer.scale is None


def _declaration(layer: StoredLayer, value: Any) -> dict[str, Any]:
    """One that has no format keeps its other fields, and leaves the format to the layer's tensors."""
    declaration = {"format": value} if isinstance(value, str) else value
    if isinstance(declaration, dict) and isinstance(declaration.get("format"), str) and declaration["format"]:
        return declaration
    if _is_float(layer):
        return {}
    if isinstance(declaration, dict) and not declaration.get("format"):
        return declaration | {"format": ""}
    raise layer.error(f"Its declaration, {shortened(str(value))}, names no format.")


def _check_format(layer: StoredLayer) -> None:
    if layer.format and not layer.declared_kind and layer.format not in layer.source.host_formats:
        remedy = "Update the pack and ComfyUI, or use an FP8, INT8 or NVFP4 version of the model."
        raise layer.error(f'Its format, "{shortened(layer.format)}", is unknown.', remedy)
    fields = layer.fields
    if not layer.format and "convrot" not in fields and (packed := sorted(_PACKED_FIELDS & fields.keys())):
        raise layer.error(f"Its declaration names no format, and its {packed[0]} fits more than one.")


def _marker_value(layer: StoredLayer) -> Any:
    files, entry = layer.source.files, layer.parts.pop("comfy_quant")
    if entry.dtype != torch.uint8 or entry.nbytes > MAX_DECLARATION_BYTES:
        if _is_float(layer):
            return None
        raise layer.error(f"Its comfy_quant is not text of at most {MAX_DECLARATION_BYTES >> 10} KiB.")
    text = files.read_bytes(entry, MAX_DECLARATION_BYTES)
    try:
        return parse_json(text.rstrip(b"\0"), files.path, "Its comfy_quant", layer.name)
    except CheckpointError:
        if b"\0" in text:
            cause = "The download is unfinished or damaged: this layer's comfy_quant holds zeros in place of text."
            raise layer.error(cause, DOWNLOAD_AGAIN) from None
        if _is_float(layer):
            return None
        raise


def _read_tensors(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    declared = 0
    for layer in layers.values():
        if "comfy_quant" in layer.parts and (declaration := _declaration(layer, _marker_value(layer))):
            layer.declaration, layer.declared_by = declaration, "comfy_quant"
            declared += 1
    if declared:
        source.evidence.append(f"comfy_quant tensors declare {declared} of its layers.")


def _header_table(source: StoredFile) -> dict[str, Any]:
    path, table = source.files.path, {}
    for text in dict.fromkeys(
        shard[LAYER_TABLE_KEY] for shard in source.files.shard_metadata if LAYER_TABLE_KEY in shard
    ):
        content = parse_json(text, path, f"The header's {LAYER_TABLE_KEY}")
        if not isinstance(content, dict) or not isinstance(content.get("layers", {}), dict):
            raise CheckpointError(path, f"The header's {LAYER_TABLE_KEY} has no table of layers.", ASK_AUTHOR)
        table.update(content.get("layers", {}))
    return table


def _tails(name: str) -> list[str]:
    """The name, then without its first part, and so on."""
    parts = name.split(".", 8)
    return [".".join(parts[start:]) for start in range(len(parts))]


def _matches(names: list[str], layers: dict[str, StoredLayer]) -> dict[str, list[StoredLayer]]:
    """The layers that each name of the header's table stands for. Tools add and strip prefixes, and leave the table."""
    weighted = {name: layer for name, layer in layers.items() if layer.codes is not None}
    found = {}
    for name in names:
        usual = [name, *(prefix + name for prefix in _PREFIXES), *(name.removeprefix(prefix) for prefix in _PREFIXES)]
        found[name] = [weighted[each] for each in usual if each in weighted][:1]
    # Under any other prefix, only a scale shows that a layer is meant.
    taken = {layer.name for each in found.values() for layer in each}
    scaled = {name: layer for name, layer in weighted.items() if name not in taken and layer.scale is not None}
    by_tail: dict[str, list[StoredLayer]] = {}
    for name, layer in scaled.items():
        for tail in _tails(name):
            by_tail.setdefault(tail, []).append(layer)
    for name in names:
        if not found[name]:
            bare = next((name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix)), name)
            found[name] = by_tail.get(bare) or [scaled[tail] for tail in _tails(name) if tail in scaled][:1]
    return found


def _contradicts(label: str, layer: StoredLayer) -> bool:
    """Whether a known label is not what the layer's tensors hold."""
    said = layer.source.vocabulary.labels.get(label, ANY_FORMAT)
    if label in INTEGER_FORMATS and not all(key in layer.parts for key in INTEGER_FORMATS[label].scales.values()):
        return True
    if layer.codes is not None and layer.codes.dtype == torch.int8:
        return said not in (ANY_FORMAT, INTEGER)
    return said not in (ANY_FORMAT, (usual_format(layer) or FP8).name)


def _join(layer: StoredLayer, entry: dict[str, Any]) -> dict[str, Any]:
    """The fields of a layer's comfy_quant and of its entry in the header. Tools leave some out of either."""
    marker, header = layer.fields, flat_fields(entry)
    disputed = [name for name in _LAYOUT_FIELDS if name in marker and name in header and marker[name] != header[name]]
    if layer.format in INTEGER_FORMATS and entry["format"] in INTEGER_FORMATS and layer.format != entry["format"]:
        disputed.insert(0, "format")
    if disputed:
        name = disputed[0]
        own, listed = shortened(str(marker[name])), shortened(str(header[name]))
        raise layer.error(f"Its comfy_quant gives {own} for {name}, and the header's table gives {listed}.")
    joined = marker | header | {"format": entry["format"] or layer.format}
    joined.pop("params", None)
    return joined


def _declare(layer: StoredLayer, entry: dict[str, Any]) -> bool:
    """Whether the header's entry describes this layer. Converters copy their source's header, so it may not."""
    if not entry or layer.format == OWN_FORMAT:
        return False
    if layer.declaration and _contradicts(entry["format"], layer):
        return False
    layer.declaration = _join(layer, entry) if layer.declaration else entry
    layer.declared_by = layer.declared_by or "header"
    return True


def _read_header(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    if all(_is_float(layer) for layer in layers.values() if layer.codes is not None):
        return  # Whatever a table says, or however broken it is, it came from the file that this one was made from.
    table = _header_table(source)
    declared, stale = 0, []
    for name, matching in _matches(list(table), layers).items():
        count = sum(_declare(layer, _declaration(layer, table[name])) for layer in matching)
        declared += count
        if not count:
            stale.append(name)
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
        request = ", and its two elements ask for unquantized activations" if marker.numel == 2 else ""
        source.evidence.append(f"It has the marker {shortened(marker.key)}{request}.")


def read_declarations(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    """Takes the markers out of `layers`, and gives each layer what they say about it."""
    _read_tensors(source, layers)
    _read_header(source, layers)
    _read_legacy_markers(source, layers)
    for layer in layers.values():
        _check_format(layer)
