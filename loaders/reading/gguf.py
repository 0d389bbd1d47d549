"""From a GGUF file's tensors to a `Checkpoint`. The architecture that its header names is often false, and unused."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import partial

import torch

from ...ops.formats import GGUF_FORMATS
from ...ops.gguf_blocks import decode_blocks
from ...ops.packed import PackedWeight
from ...ops.scheme import Scheme
from ..checkpoint import Checkpoint, LayerSpec, Notice, TensorSpec
from ..errors import CheckpointError, list_briefly, shortened
from ..files.gguf_header import GgufEntry
from ..files.model_files import ModelFiles

# ggml's own tools drop a tensor's leading axes of length 1. These had that many axes.
_AXES = {
    re.compile(r"(^|\.)(x|cap|siglip)_pad_token$"): 2,
    re.compile(r"(^|[._])(blocks\.\d+|head)\.modulation$"): 3,
    re.compile(r"(^|\.)(img_emb\.emb_pos|pos_embed|positional_encoding|register_tokens)$"): 3,
}
_WAN_PATCHES = re.compile(r"(^|[._])patch_embedding\.weight$")
_PROJECTION = re.compile(r"\.proj_(in|out)\.weight$")
_SCALE_BESIDE = re.compile(r"(.+)\.(scale|weight_scale\w*|scale_weight)")
_EXPANDED_SHARE = 0.05  # Of the file's bytes. Up to here, decoded tensors are not worth a warning.


def _model_shape(entry: GgufEntry, entries: Mapping[str, GgufEntry], is_sdxl: bool) -> tuple[int, ...]:
    """Undoes what ggml, which has at most four axes, and stable-diffusion.cpp do to shapes."""
    key, shape = entry.key, entry.true_shape
    if is_sdxl and shape[2:] == (1, 1) and _PROJECTION.search(key):  # Linear layers, stored as convolutions.
        return shape[:2]
    if len(shape) == 4 and _WAN_PATCHES.search(key) and (bias := entries.get(key.removesuffix("weight") + "bias")):
        outputs = math.prod(bias.true_shape)
        if shape[0] > outputs and shape[0] % outputs == 0:
            return outputs, shape[0] // outputs, *shape[1:]
    axes = next((count for pattern, count in _AXES.items() if pattern.search(key)), 0)
    return (1,) * (axes - len(shape)) + shape


def _stays_packed(entry: GgufEntry, shape: tuple[int, ...]) -> bool:
    kind = GGUF_FORMATS[entry.type_name].gguf
    return kind is not None and entry.key.endswith(".weight") and len(shape) == 2 and shape[1] % kind.values == 0


def _layer(files: ModelFiles, entry: GgufEntry, shape: tuple[int, ...]) -> LayerSpec:
    format = GGUF_FORMATS[entry.type_name]
    scheme = Scheme(format.name, format.codes, (shape[0], shape[1]))

    def load() -> PackedWeight:
        qdata = files.tensor(entry).view(format.code_shape(scheme.shape))
        return PackedWeight(scheme, qdata, qdata.new_ones((1, 1), dtype=torch.float32))

    return LayerSpec(scheme, scheme.nbytes, load)


def _load_tensor(files: ModelFiles, entry: GgufEntry, shape: tuple[int, ...]) -> torch.Tensor:
    stored = files.tensor(entry)
    if entry.type_name in GGUF_FORMATS and (kind := GGUF_FORMATS[entry.type_name].gguf):
        values = stored.new_empty(shape, dtype=torch.float32)
        return decode_blocks(stored, kind, values.new_ones(1), values)
    return stored if stored.shape == shape else stored.view(shape)


def _refuse_scales_beside(checkpoint: Checkpoint) -> None:
    for key in checkpoint.tensors:
        if (match := _SCALE_BESIDE.fullmatch(key)) and match[1] in checkpoint.layers:
            cause = f"Its {shortened(match[2])} lies outside its GGUF blocks, and this pack does not know its meaning."
            raise CheckpointError(checkpoint.path, cause, "Use another version of the model.", match[1])


def _report_decoded(checkpoint: Checkpoint) -> None:
    decoded = {key: spec.nbytes for key, spec in checkpoint.tensors.items() if spec.decoded}
    if not decoded:
        return
    names = list_briefly(list(decoded))
    message = f"{names}: decoded on loading, since only linear layers whose rows are whole blocks stay packed."
    if sum(decoded.values()) > _EXPANDED_SHARE * checkpoint.file_bytes:
        remedy = "The result is right, but the model takes more memory than its file."
        checkpoint.warnings.append(Notice(message, remedy))
    else:
        checkpoint.evidence.append(message)


def gguf_entries(files: ModelFiles) -> dict[str, GgufEntry]:
    """Empty for a safetensors model."""
    return {key: entry for key, entry in files.entries.items() if isinstance(entry, GgufEntry)}


def add_gguf_tensors(checkpoint: Checkpoint, files: ModelFiles) -> None:
    """Fills an empty checkpoint."""
    entries = gguf_entries(files)
    is_sdxl = any(key.endswith("label_emb.0.0.weight") for key in entries)
    for key, entry in entries.items():
        shape, is_quantized = _model_shape(entry, entries, is_sdxl), entry.type_name in GGUF_FORMATS
        if is_quantized and _stays_packed(entry, shape):
            checkpoint.layers[key.removesuffix(".weight")] = _layer(files, entry, shape)
        else:
            dtype, load = torch.float32 if is_quantized else entry.dtype, partial(_load_tensor, files, entry, shape)
            checkpoint.tensors[key] = TensorSpec(shape, dtype, entry.nbytes, load, decoded=is_quantized)
    counts = Counter(entry.type_name for entry in entries.values()).most_common()
    checkpoint.evidence.append(
        f"Its header gives each tensor's type: {', '.join(f'{n} {name}' for name, n in counts)}."
    )
    _refuse_scales_beside(checkpoint)
    _report_decoded(checkpoint)
