"""Every format, for every matrix of a model, under every set of names that ComfyUI accepts."""

from itertools import product

import comfy.utils
import pytest
import torch
from safetensors.torch import save_file

from . import reference
from .dialect_writers import modelopt_svdquant
from .gguf_files import write_gguf
from .integer_layers import HOST_WRITERS

# Each writer, with what must divide a matrix's rows and columns. Any other matrix is written by `_FALLBACKS`.
_WRITERS = {
    "fp8-tensor": (reference.comfy_fp8, 1, 1),
    "int8-convrot": (HOST_WRITERS["int8-convrot"], 1, 64),
    "nvfp4": (reference.comfy_nvfp4, 16, 16),
    "fp8-block": (reference.musubi_block, 1, 64),
    "w4a8": (HOST_WRITERS["w4a8"], 1, 256),
    "smoothed": (reference.smoothed_nvfp4, 16, 16),
    "fp8-channel": (reference.musubi_channel, 1, 1),
    "int8": (HOST_WRITERS["int8"], 1, 1),
    "mxfp8": (reference.comfy_mxfp8, 32, 32),
    "w4a4": (HOST_WRITERS["w4a4"], 1, 256),
    "fp8-tile": (reference.deepseek_tiles, 128, 128),
    "svdquant": (modelopt_svdquant, 32, 32),
}
_FALLBACKS = {"svdquant": None, **dict.fromkeys(HOST_WRITERS, HOST_WRITERS["int8"])}
FORMATS = (*_WRITERS, "gguf")
INTEGER_FORMATS = tuple(HOST_WRITERS)
KINDS_OF_FORMAT = (
    ("fp8-tensor", "fp8-block", "fp8-channel", "mxfp8", "fp8-tile"),
    ("nvfp4", "smoothed", "svdquant"),
    ("int8-convrot", "int8"),
    ("w4a4", "w4a8"),
)


def write(path, state, format, metadata=None, under=""):
    """Writes `state` with each 2-D weight `under` a prefix quantized. Gives the file, its twin, and those keys."""
    state = {key: value.float().contiguous() if value.is_floating_point() else value for key, value in state.items()}
    keys = [key for key, value in state.items() if key.endswith(".weight") and value.dim() == 2]
    keys = [key for key in keys if key.startswith(under)]
    if format == "gguf":
        path, keys = path.with_suffix(".gguf"), [key for key in keys if state[key].shape[1] % 32 == 0]
        return path, write_gguf(path, state, keys=keys, architecture=None, metadata=metadata), keys
    stored, twin, quantized = dict(state), dict(state), []
    writer, rows, columns = _WRITERS[format]
    for key in keys:
        fits = state[key].shape[0] % rows == 0 and state[key].shape[1] % columns == 0
        if chosen := writer if fits else _FALLBACKS.get(format, reference.comfy_fp8):
            tensors, twin[key] = chosen(stored.pop(key))
            stored |= {key.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}
            quantized.append(key)
    path = path.with_suffix(".safetensors")
    save_file({key: value.contiguous().clone() for key, value in stored.items()}, path, metadata)
    return path, twin, quantized


def _unet_table():
    config = {"num_res_blocks": [1, 1, 1], "channel_mult": [1, 2, 2], "transformer_depth": [0, 1, 2]}
    return comfy.utils.unet_to_diffusers(
        config | {"transformer_depth_output": [0, 0, 1, 1, 2, 2], "transformer_depth_middle": 1}
    )


# ComfyUI's own tables, from a key of diffusers to (its own key, the slice of it, a swap of halves).
DIFFUSERS_TABLES = {
    "flux": lambda: comfy.utils.flux_to_diffusers({"depth": 2, "depth_single_blocks": 2, "hidden_size": 128}),
    "sd3.5": lambda: comfy.utils.mmdit_to_diffusers({"depth": 2, "num_blocks": 2}),
    "z_image": lambda: comfy.utils.z_image_to_diffusers({"n_layers": 2, "dim": 256}),
    "sdxl": _unet_table,
}


def _entries(architecture, own_state):
    """For each slice of each of the model's tensors, the first of diffusers' names for it."""
    entries = {}
    for key, target in DIFFUSERS_TABLES[architecture]().items():
        own, part, *swap = (target, None) if isinstance(target, str) else target
        if own in own_state and ".processor." not in key and not key.startswith("class_embedding."):
            entries.setdefault((own, part), (key, own, part, swap[0] if swap else lambda each: each))
    sliced = {own for own, part in entries if part}  # The table of Flux also has Flux 2's names for whole layers.
    return [entry for (own, part), entry in entries.items() if part or own not in sliced]


def to_diffusers(architecture, state):
    entries = _entries(architecture, state)
    renamed = {key: swap(state[own].narrow(*part) if part else state[own]) for key, own, part, swap in entries}
    return renamed | {key: value for key, value in state.items() if key not in {own for _, own, _, _ in entries}}


def from_diffusers(architecture, renamed, like):
    state = {key: renamed.get(key, value).to(torch.float32, copy=True) for key, value in like.items()}
    for key, own, part, swap in _entries(architecture, like):
        (state[own].narrow(*part) if part else state[own]).copy_(swap(renamed[key]))
    return state


def release_product(rows, columns, in_ci=()):
    """Every pair. CI runs those `in_ci`, and the release the rest."""
    return [pytest.param(*pair, marks=() if pair in in_ci else pytest.mark.release) for pair in product(rows, columns)]


def sampled_product(rows, columns, always=()):
    """Every pair. CI runs `always`, and one pair for each row and each column."""
    rows, columns = list(rows), list(columns)
    sample = {(rows[i % len(rows)], columns[i % len(columns)]) for i in range(max(len(rows), len(columns)))}
    return release_product(rows, columns, sample | set(always))
