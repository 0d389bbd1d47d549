"""From a path to a `Checkpoint`: groups the tensors into layers, and gives each to the dialect that claims it."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch

from ...ops.formats import CODE_TYPES
from ..checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec, Notice, TensorSpec, float_values
from ..dialects import DIALECTS, vllm_omni
from ..errors import CheckpointError, shortened
from ..evidence import declarations, unknown_settings
from ..evidence.blocks import check_blocks
from ..evidence.depth import check_depth
from ..evidence.unfinished import refuse_unfinished
from ..files import config
from ..files.gguf_header import GGUF_SUFFIX
from ..files.model_files import ModelFiles, OpenFile
from ..files.shards import MODEL_SUFFIXES
from ..options import Options
from ..save import DIFFUSERS_GUARD_KEY
from ..stored.grouped import formats_held
from ..stored.layer import StoredFile, StoredLayer, Vocabulary
from ..stored.specs import take_low_rank
from .gguf import add_gguf_tensors, gguf_entries
from .leftovers import read_leftovers

_Spec = LayerSpec | KitchenLayerSpec | TensorSpec

_ADAPTER = re.compile(
    r"[._](lora\d?[._](up|down|mid|A|B)|lora_linear_layer|lokr_[wt]\d\w*|hada_[wt]\d\w*|oft_blocks|diff(_[bm])?"
    r"|dora_scale|lora_magnitude_vector)(\.|$)"
)
_LORA = (
    "It is a LoRA, not a model.",
    'Move it to the loras folder, and add it with "Load LoRA" or, in a wrapper graph, "WanVideo Lora Select".',
)
_NUNCHAKU = (
    "It is a Nunchaku (SVDQuant) model.",
    "Load it with the Nunchaku DiT loader from ComfyUI-nunchaku. A model for vLLM-Omni, which has the same keys, loads "
    "here from a folder of its own with its config.json.",
)
_BITSANDBYTES = (
    "It is a bitsandbytes (NF4, FP4 or int8) model.",
    'Load it with "CheckpointLoaderNF4" from ComfyUI_bitsandbytes_NF4, or use an FP8 or NVFP4 version.',
)
_GPTQ = ("It is a GPTQ or AWQ model.", "Load it with transformers, or use an FP8 or NVFP4 version.")
_QUANTO = (
    "It is in one of optimum-quanto's packed integer formats.",
    "Load it with optimum-quanto, or use an FP8 or NVFP4 version.",
)
_KIND_BY_SUFFIX = {
    **dict.fromkeys(("wscales", "wcscales", "wtscale", "wzeros", "smooth_factor"), _NUNCHAKU),
    **dict.fromkeys(("bitsandbytes__nf4", "bitsandbytes__fp4", "quant_map", "SCB"), _BITSANDBYTES),
    "qzeros": _GPTQ,
    "qweight": _GPTQ,
    "_data": _QUANTO,
}


def _refuse_other_kinds(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    """Raises for a safetensors file that is for another loader, and names that loader."""
    files = source.files
    unclaimed = [layer for layer in layers.values() if not layer.format and not vllm_omni.claims(layer)]
    suffixes = {name for layer in unclaimed for name in layer.parts}
    if "qweight" in suffixes and "nunchaku" in files.metadata.get("model_class", "").lower():
        raise CheckpointError(files.path, *_NUNCHAKU)
    for name, kind in _KIND_BY_SUFFIX.items():
        if name in suffixes:
            raise CheckpointError(files.path, *kind)
    # A model with adapters built in has a weight for each pair of them, and others besides.
    matrices = [key for key, entry in files.entries.items() if len(entry.shape) >= 2]
    adapters = sum(1 for key in matrices if _ADAPTER.search(key))
    if adapters > 2 * (len(matrices) - adapters):
        raise CheckpointError(files.path, *_LORA)


def _group_by_layer(source: StoredFile) -> dict[str, StoredLayer]:
    layers: dict[str, StoredLayer] = {}
    for key, entry in source.files.entries.items():
        if key == DIFFUSERS_GUARD_KEY and entry.dtype == torch.uint8:
            continue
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
    """Without what describes the stored bytes, which would be wrong for any file written from this checkpoint."""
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
    # The kitchen dialect has checked the layers that the file itself declares in ComfyUI's formats.
    declared = {
        name
        for name, spec in specs.items()
        if isinstance(spec, KitchenLayerSpec) and layers[name].format == spec.format
    }
    ours = [layers[name] for name in specs if name not in declared]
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
            checkpoint.kitchen_layers[name] = spec
            quantized[name] = spec.shape, 0
        else:
            checkpoint.tensors[f"{name}.weight"] = spec
            quantized[name] = spec.shape, 0
    checkpoint.tensors.update(read_leftovers(source, layers, quantized))


def _read_gguf(source: StoredFile, whole: bool, load_warnings: list[Notice]) -> Checkpoint:
    """Its header gives each tensor's type, so no dialect has a part in it."""
    files, layers = source.files, _group_by_layer(source)
    refuse_unfinished(source, layers.values(), is_strict=True)
    _refuse_other_kinds(source, layers)
    check_blocks(source, layers, refuse=whole)
    checkpoint = Checkpoint(files.path, files.file_bytes, files.metadata, "GGUF", {}, {}, {}, stamps=files.stamps)
    checkpoint.warnings, checkpoint.load_warnings = source.warnings, load_warnings
    add_gguf_tensors(checkpoint, files)
    return checkpoint


def _read(source: StoredFile, whole: bool, load_warnings: list[Notice]) -> Checkpoint:
    files = source.files
    if len(files.files) > 1:
        source.evidence.append(f"Its {len(files.files)} shards are read as one model.")
    layers = _group_by_layer(source)
    refuse_unfinished(source, layers.values())
    declarations.read_declarations(source, layers)
    _refuse_other_kinds(source, layers)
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
        kitchen_layers={},
        tensors={},
        evidence=source.evidence,
        warnings=source.warnings,
        load_warnings=load_warnings,
        stamps=files.stamps,
    )
    _fill(checkpoint, source, layers, specs)
    if checkpoint.low_rank:
        source.evidence.append(f"SVDQuant keeps a low-rank term beside {len(checkpoint.low_rank)} of its layers.")
    if source.sidecar.remark:
        source.evidence.append(source.sidecar.remark)
    return checkpoint


def _open_with_host(open_file: OpenFile, warnings: list[Notice], path: Path) -> dict[str, torch.Tensor] | None:
    if path.suffix.lower() not in (*MODEL_SUFFIXES, GGUF_SUFFIX):  # A host would take any other for a pickle.
        return None
    try:
        return open_file(path)
    except Exception as error:  # It has no error type of its own, not even for a dtype that it does not know.
        failure = shortened(f"{type(error).__name__}: {error}")
        message = f"ComfyUI's own reader failed on {path.name} ({failure}), so the pack opened the file itself."
        remedy = "The result is right, but the model may take more RAM. If it does, update ComfyUI."
        warnings.append(Notice(message, remedy))
        return None


def read_checkpoint(
    path: str | os.PathLike[str],
    dialect: str = "auto",
    *,
    open_file: OpenFile | None = None,
    streams: bool = False,
    host_formats: Collection[str] = (),
    whole: bool = True,
) -> Checkpoint:
    """Reads a GGUF or safetensors file, any one of its shards, a shard index or a folder, without loading weights.

    `open_file` and `streams` are as in `ModelFiles`. `host_formats` are further `comfy_quant` formats that the host
    can load: layers in those become `KitchenLayerSpec`s. Without `whole`, missing blocks are only a warning.
    """
    Options(dialect=dialect)  # Raises for a name that is not a dialect.
    load_warnings: list[Notice] = []
    if open_file is not None:
        open_file = partial(_open_with_host, open_file, load_warnings)
    try:
        files = ModelFiles(Path(path), open_file, streams=streams)
    except CheckpointError as error:
        traceback.clear_frames(error.__traceback__)  # They hold shards open, which Windows could not then rename.
        raise
    source = StoredFile(files, config.Sidecar(files), Vocabulary(DIALECTS), dialect, host_formats)
    try:
        read = _read_gguf if gguf_entries(files) else _read
        checkpoint = read(source, whole, load_warnings)
    except CheckpointError:
        files.close()  # The error's traceback would hold the files, and Windows could not then replace them.
        raise
    check_depth(checkpoint)
    return checkpoint
