"""From a path to a `Checkpoint`: groups the tensors into layers, and gives each to the dialect that claims it."""

from __future__ import annotations

import os
import traceback
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch

from ...ops.formats import CODE_TYPES
from ..checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec, Notice, TensorSpec
from ..dialects import DIALECTS
from ..errors import CheckpointError
from ..evidence import config, declarations, unknown_settings
from ..evidence.blocks import check_blocks
from ..evidence.unfinished import refuse_unfinished
from ..files.model_files import ModelFiles, OpenFile
from ..options import Options
from .canonical import float_values
from .dialect import Vocabulary
from .grouped import formats_held
from .leftovers import read_leftovers
from .low_rank import take_low_rank
from .other_kinds import refuse_other_kinds
from .stored import StoredFile, StoredLayer

_Spec = LayerSpec | KitchenLayerSpec | TensorSpec


def _group(source: StoredFile) -> dict[str, StoredLayer]:
    layers: dict[str, StoredLayer] = {}
    for key, entry in source.files.entries.items():
        name, suffix = source.vocabulary.split(key)
        if name not in layers:
            layers[name] = StoredLayer(source, name)
        layers[name].parts[suffix] = entry
    return layers


def _survey(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    """What the whole file holds, which tells whether a sidecar can be its own and whether a scale is missing."""
    for layer in layers.values():
        codes, scale = layer.codes, layer.scale
        if scale is not None and codes is not None:
            scale_count = sum(key in layer.parts for key in source.vocabulary.scale_keys)
            held = formats_held(codes, scale, has_float_scale=scale_count > 1)
            source.sidecar.bits.add(CODE_TYPES[held[0].codes].bits if held else 8)
        has_input_scale = "input_scale" in layer.parts or "scale_input" in layer.parts
        if scale is not None or layer.marker is not None or has_input_scale:
            source.scaled_models.add(layer.model)


def _model_metadata(metadata: dict[str, str]) -> dict[str, str]:
    """Without what describes the stored bytes, which would be wrong for any file written from this reading."""
    spent = {config.CONFIG_KEY, config.LAYER_TABLE_KEY}.union(*(each.header_keys(metadata) for each in DIALECTS))
    return {key: value for key, value in metadata.items() if key not in spent}


def _unpacked(spec: _Spec, source: StoredFile) -> TensorSpec:
    """The weight of a module that was saved by itself has no layer name to keep it packed under."""
    if isinstance(spec, TensorSpec):
        return spec
    message = "Its weight has no layer name, so it loads unquantized."
    source.warnings.append(Notice(message, 'To keep it packed, save it as "<layer>.weight".'))
    shape = spec.scheme.shape if isinstance(spec, LayerSpec) else spec.shape
    return TensorSpec(shape, torch.float32, spec.nbytes, partial(float_values, spec), decoded=True)


def _run_dialects(source: StoredFile, layers: dict[str, StoredLayer]) -> dict[str, _Spec]:
    specs: dict[str, _Spec] = {}
    for dialect in DIALECTS:
        claimed = [layer for name, layer in layers.items() if name not in specs and dialect.claims(layer)]
        if claimed:
            specs.update({layer.name: spec for layer, spec in dialect.read(claimed, source)})
    return {name: specs[name] for name in layers if name in specs}  # In the file's order, which reads fastest.


def _check_settings(source: StoredFile, layers: dict[str, StoredLayer], specs: dict[str, _Spec]) -> None:
    ours = [layers[name] for name, spec in specs.items() if not isinstance(spec, KitchenLayerSpec)]
    unknown_settings.check_declarations(source, ours)
    # Beside layers that comfy_quant declares, a config is another model's, or that of the file's source.
    if any(layer.declared_by != "comfy_quant" for layer in ours):
        has_groups = any(isinstance(spec, LayerSpec) and spec.scheme.format.is_grouped for spec in specs.values())
        unknown_settings.check_config(source, has_groups)


def _fill(checkpoint: Checkpoint, source: StoredFile, layers: dict[str, StoredLayer], specs: dict[str, _Spec]) -> None:
    quantized: dict[str, tuple[tuple[int, ...], int]] = {}
    for name, spec in specs.items():
        if "weight" in layers[name].parts:
            raise layers[name].error("It has a weight in two formats at once.")
        if not name:
            checkpoint.tensors["weight"] = unpacked = _unpacked(spec, source)
            quantized[name] = unpacked.shape, 0
        elif isinstance(spec, LayerSpec):
            checkpoint.layers[name] = spec
            quantized[name] = spec.scheme.shape, 2 * spec.scheme.format.group if spec.scheme.format.is_grouped else 0
            if term := take_low_rank(layers[name], spec):
                checkpoint.low_rank[name] = term
        elif isinstance(spec, KitchenLayerSpec):
            checkpoint.foreign[name] = spec
            quantized[name] = spec.shape, 0
        else:
            checkpoint.tensors[f"{name}.weight"] = spec
            quantized[name] = spec.shape, 0
    checkpoint.tensors.update(read_leftovers(source, layers, quantized))


def _understand(source: StoredFile, whole: bool) -> Checkpoint:
    files = source.files
    if len(files.files) > 1:
        source.evidence.append(f"Its {len(files.files)} shards are read as one model.")
    layers = _group(source)
    refuse_unfinished(source, layers.values())
    declarations.read_declarations(source, layers)
    refuse_other_kinds(source, layers)
    check_blocks(source, layers, refuse=whole)
    _survey(source, layers)
    specs = _run_dialects(source, layers)
    _check_settings(source, layers, specs)

    checkpoint = Checkpoint(
        files.path,
        files.file_bytes,
        _model_metadata(files.metadata),
        ", ".join(name for name, _ in source.producers.most_common()) or "unquantized",
        layers={},
        foreign={},
        tensors={},
        evidence=source.evidence,
        warnings=source.warnings,
        load_warnings=files.warnings,
        stamps=files.stamps,
    )
    _fill(checkpoint, source, layers, specs)
    if checkpoint.low_rank:
        source.evidence.append(f"SVDQuant keeps a low-rank term beside {len(checkpoint.low_rank)} of its layers.")
    if source.sidecar.remark:
        source.evidence.append(source.sidecar.remark)
    return checkpoint


def read_checkpoint(
    path: str | os.PathLike[str],
    dialect: str = "auto",
    *,
    open_file: OpenFile | None = None,
    streams: bool = False,
    host_formats: Collection[str] = (),
    whole: bool = True,
) -> Checkpoint:
    """Understands a safetensors file, any one of its shards, a shard index or a folder, without loading weights.

    `open_file` lets a host map each shard its own way, and `streams` maps none whole. `host_formats` are further
    `comfy_quant` formats that the host can load: layers in those become `KitchenLayerSpec`s. Without `whole`, missing
    blocks are only a warning.
    """
    Options(dialect=dialect)  # Raises for a name that is not a dialect.
    try:
        files = ModelFiles(Path(path), open_file, streams=streams)
    except CheckpointError as error:
        traceback.clear_frames(error.__traceback__)  # They hold shards open, which Windows could not then rename.
        raise
    source = StoredFile(files, config.Sidecar(files), Vocabulary(DIALECTS), dialect, host_formats)
    try:
        return _understand(source, whole)
    except CheckpointError:
        files.close()  # The error's traceback would hold the files, and Windows could not then replace them.
        raise
