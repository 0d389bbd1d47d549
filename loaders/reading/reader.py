"""From a path to a `Reading`: groups the file's tensors into layers, and gives each to the dialect that claims it."""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch

from ..dialects import DIALECTS, torchao
from ..dialects.scaled_fp8 import SCALE_KEYS
from ..errors import CheckpointError
from ..evidence import config, declarations
from ..files.checkpoint import Checkpoint, OpenFile
from ..options import Options
from ..spec import ForeignLayer, LayerSpec, Notice, Reading, TensorSpec
from .canonical import float_values
from .leftovers import read_leftovers
from .other_kinds import refuse_other_kinds
from .stored import StoredFile, StoredLayer


def _group(source: StoredFile) -> dict[str, StoredLayer]:
    layers: dict[str, StoredLayer] = {}
    for key, entry in source.checkpoint.entries.items():
        name, _, suffix = key.rpartition(".")
        if not name and key != suffix:  # A leading dot must not make it the same as the key without one.
            suffix = f".{key}"
        if name not in layers:
            layers[name] = StoredLayer(source, name)
        layers[name].parts[suffix] = entry
    return layers


def _survey(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    """What the whole file holds, which tells whether a sidecar can be its own and whether a scale is missing."""
    for layer in layers.values():
        scale = next((layer.parts[key] for key in (*SCALE_KEYS, "_weight_scale") if key in layer.parts), None)
        codes = layer.parts.get("weight") or layer.parts.get("weight_packed")
        if scale is not None and codes is not None:
            source.sidecar.bits.add(4 if codes.dtype == torch.uint8 and not scale.is_float else 8)
        has_input_scale = "input_scale" in layer.parts or "scale_input" in layer.parts
        if scale is not None or layer.marker is not None or has_input_scale:
            source.scaled_models.add(layer.model)


def _refuse_transforms(source: StoredFile) -> None:
    found = source.sidecar.config
    if found and found.fields.get("transform_config") and config.COMPRESSED_TENSORS in source.producers:
        cause = f"Its weights were rotated ({found.place} has a transform_config), and this pack cannot undo that."
        raise CheckpointError(source.checkpoint.path, cause, "Use a version that was quantized without transforms.")


def _model_metadata(metadata: dict[str, str]) -> dict[str, str]:
    """Without what describes the stored bytes, which would be wrong for any file written from this reading."""
    spent = {config.CONFIG_KEY, declarations.LAYER_TABLE_KEY, *torchao.header_keys(metadata)}
    return {key: value for key, value in metadata.items() if key not in spent}


def _unpacked(spec: LayerSpec | ForeignLayer | TensorSpec, source: StoredFile) -> TensorSpec:
    """The weight of a module that was saved by itself has no layer name to keep it packed under."""
    if isinstance(spec, TensorSpec):
        return spec
    message = "Its weight has no layer name, so it loads unquantized."
    source.warnings.append(Notice(message, 'To keep it packed, save it as "<layer>.weight".'))
    shape = spec.scheme.shape if isinstance(spec, LayerSpec) else spec.shape
    return TensorSpec(shape, torch.float32, spec.nbytes, partial(float_values, spec), decoded=True)


def read_checkpoint(
    path: str | os.PathLike[str],
    dialect: str = "auto",
    *,
    open_file: OpenFile | None = None,
    host_formats: Collection[str] = (),
) -> Reading:
    """Understands a safetensors file, any one of its shards, a shard index or a folder, without loading weights.

    `open_file` lets a host map each shard its own way. `host_formats` are further `comfy_quant` formats that the host
    can load: layers in those become `ForeignLayer`s.
    """
    Options(dialect=dialect)  # Raises for a name that is not a dialect.
    checkpoint = Checkpoint(Path(path), open_file)
    source = StoredFile(checkpoint, config.Sidecar(checkpoint), dialect, host_formats)
    if len(checkpoint.files) > 1:
        source.evidence.append(f"Its {len(checkpoint.files)} shards are read as one model.")
    layers = _group(source)
    declarations.read_declarations(source, layers)
    refuse_other_kinds(source, layers)
    _survey(source, layers)

    metadata = _model_metadata(checkpoint.metadata)
    reading = Reading(
        checkpoint.path, checkpoint.file_bytes, metadata, "", {}, {}, {}, source.evidence, source.warnings
    )
    specs = {}
    for reader in DIALECTS:
        claimed = [layer for name, layer in layers.items() if name not in specs and reader.claims(layer)]
        if claimed:
            specs.update({layer.name: spec for layer, spec in reader.read(claimed, source)})
    quantized: dict[str, tuple[tuple[int, ...], int]] = {}
    for name, layer in layers.items():  # In the file's order, which reads fastest.
        if (spec := specs.get(name)) is None:
            continue
        if "weight" in layer.parts:
            raise layer.error("It has a weight in two formats at once.")
        if not name:
            reading.tensors["weight"] = unpacked = _unpacked(spec, source)
            quantized[name] = unpacked.shape, 0
        elif isinstance(spec, LayerSpec):
            reading.layers[name] = spec
            quantized[name] = spec.scheme.shape, 2 * spec.scheme.traits.group if spec.scheme.traits.is_grouped else 0
        elif isinstance(spec, ForeignLayer):
            reading.foreign[name] = spec
            quantized[name] = spec.shape, 0
        else:
            reading.tensors[f"{name}.weight"] = spec
            quantized[name] = spec.shape, 0
    reading.tensors.update(read_leftovers(source, layers, quantized))

    if source.scaled_models:
        _refuse_transforms(source)
    if source.sidecar.remark:
        source.evidence.append(source.sidecar.remark)
    reading.producer = ", ".join(name for name, _ in source.producers.most_common()) or "unquantized"
    return reading
