"""The check after a text encoder's load. Its files have parts that ComfyUI does not build, and the reverse."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from functools import partial

import torch

from ...loaders.checkpoint import Notice
from ...loaders.errors import list_briefly
from ..spare_layers import Leftover, refuse_or_report
from .encoder_files import idle_keys
from .files import LoadedFile
from .lazy_weights import LazyWeight
from .load_check import HOST, guard_missing, partial_model_error, refuse_call, take_key_lists, unloaded_weights

_BLOCK = re.compile(r"(.*?(?:block|layer)s?)\.(\d+)\.")
# A file may lack these, or hold them under names that ComfyUI does not read.
_NOT_FOR_PROMPTS = re.compile(r"(^|\.)(vision_model|visual|audio_model|(audio|multi_modal)_projector|lm_head)\.")
_NEVER_NEEDED = re.compile(r"(^|\.)(logit_scale|text_projection\.weight)$")  # Most CLIP-L files lack both.
_FINAL_NORM = re.compile(r"(final_layer_norm|model\.norm)\.")
_TOKEN_TABLE = re.compile(r"\.(embed_tokens|shared|token_embedding|word_embeddings)\.weight$")
_FROM_CODES = (".pre_quant_scale", ".input_scale")  # They come with a quantized weight, under no key of their own.
_PREFIX = re.compile(r"^(model\.diffusion_model|text_encoders)\.")  # In an all-in-one checkpoint.


def _endings(key: str) -> list[str]:
    """Of "a.b.c", they are "a.b.c" and "b.c". ComfyUI puts prefixes of its own before a file's keys."""
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(len(parts) - 1)]


def _block_of(key: str) -> str | None:
    found = _BLOCK.match(key)
    return None if found is None else found[0]


def _unread_keys(model: torch.nn.Module) -> set[str]:
    """An encoder that gives an earlier block's state still runs its last block, which some files leave out."""
    unread = idle_keys(model)
    for name, encoder in model.named_modules():
        layer, index = getattr(encoder, "layer", None), getattr(encoder, "layer_idx", None)
        if not hasattr(encoder, "transformer") or not (isinstance(layer, list) or (layer == "hidden" and index != -1)):
            continue
        keys = [key for key, _ in encoder.named_parameters(name) if not _NOT_FOR_PROMPTS.search(key)]
        blocks = {key: int(found[2]) for key in keys if (found := _BLOCK.match(key))}
        last = max(blocks.values(), default=None)
        unread |= {key for key, number in blocks.items() if number == last}
        if not getattr(encoder, "layer_norm_hidden_state", False):
            unread.update(filter(_FINAL_NORM.search, keys))
    return unread


def _last_parts(key: str) -> str:
    return ".".join(key.split(".")[-2:])


def _missing_keys(model: torch.nn.Module, file_keys: Collection[str], reported: Collection[str]) -> list[str]:
    """ComfyUI renames keys, and loads one file after another. So a key that no file has needs a second sign."""
    held = {_PREFIX.sub("", key) for key in file_keys}
    held_last_parts = set(map(_last_parts, held))
    keys = [key for key, _ in model.named_parameters() if not key.endswith(_FROM_CODES)]
    absent = {key for key in keys if held.isdisjoint(_endings(key))}
    kinds = {key: _BLOCK.sub(r"\1.", key, count=1) for key in keys if _BLOCK.match(key) and key.endswith(".weight")}
    held_kinds = {kind for key, kind in kinds.items() if key not in absent}
    encoders_by_name = {kind.partition(".")[0] for kind in held_kinds}

    def is_missing(key: str) -> bool:
        if any(ending in reported for ending in _endings(key)):  # Only quantized files get ComfyUI's report.
            return True
        if kinds.get(key) in held_kinds:  # Another block has it.
            return True
        return key.partition(".")[0] in encoders_by_name and _last_parts(key) not in held_last_parts

    missing = {*filter(is_missing, absent), *unloaded_weights(model)}
    return [key for key in keys if key in missing and not _NEVER_NEEDED.search(key)]


def _check_missing(path: str, model: torch.nn.Module, missing: list[str]) -> None:
    optional = list(filter(_NOT_FOR_PROMPTS.search, missing))
    unread = _unread_keys(model).union(optional)
    needed = [key for key in missing if key not in unread]
    if fatal := [key for key in needed if _BLOCK.match(key) or _TOKEN_TABLE.search(key)]:
        raise partial_model_error(path, fatal, ", and that the node's type suits it")
    guard_missing(path, model, [*needed, *optional])
    for key in optional:
        if key.endswith(".model.lm_head.weight"):  # Most models multiply by it without calling it.
            owner = model.get_submodule(key.removesuffix(".model.lm_head.weight"))
            vars(owner)["logits"] = partial(refuse_call, path, key)


def _lost_layers(model: torch.nn.Module, weights: list[LazyWeight]) -> list[Leftover]:
    """Quantized layers that went unused, in a block that was loaded or in the shape of a layer that stayed empty."""
    blocks = {_block_of(f"{each.layer}.") for each in weights if each.uses} - {None}
    unloaded = [
        key for key in unloaded_weights(model) if not (_NOT_FOR_PROMPTS.search(key) or _NEVER_NEEDED.search(key))
    ]
    empty = {(key.split(".")[-2], model.get_parameter(key).shape) for key in unloaded}
    return [
        Leftover(each.path, f"{each.layer}.weight")
        for each in weights
        if not each.uses and (_block_of(f"{each.layer}.") in blocks or (each.layer.split(".")[-1], each.shape) in empty)
    ]


def _lost_beside_codes(weights: Iterable[LazyWeight], unexpected: Iterable[str]) -> list[Leftover]:
    """Whatever lies beside a quantized weight is a part of its layer, such as a rotation or a second scale."""
    by_layer = {name: each for each in weights if each.uses for name in (each.layer, *_endings(each.layer))}
    lost = []
    for key in unexpected:
        layer, _, suffix = key.rpartition(".")
        if layer in by_layer and suffix not in ("weight", "bias", "comfy_quant"):
            lost.append(Leftover(by_layer[layer].path, f"{by_layer[layer].layer}.{suffix}"))
    return lost


def _lost_in_blocks(path: str, model: torch.nn.Module, unexpected: Iterable[str]) -> list[Leftover]:
    """Weights and biases of blocks that the model has."""
    known = {ending for key, _ in model.named_parameters(remove_duplicate=False) for ending in _endings(key)}
    blocks = set(map(_block_of, known)) - {None}
    layers = (key for key in unexpected if key.endswith((".weight", ".bias")))
    return [Leftover(path, key) for key in layers if key not in known and _block_of(key) in blocks]


def check_encoder_model(files: Sequence[LoadedFile], model: torch.nn.Module, weights: list[LazyWeight]) -> list[Notice]:
    """Raises for a layer that is lost or not whole. `weights` are the files' quantized layers for this model."""
    path, (missing, unexpected) = " and ".join(file.path for file in files), take_key_lists(model)
    lost = _lost_beside_codes(weights, unexpected) + _lost_layers(model, weights)
    notices = refuse_or_report(lost or _lost_in_blocks(path, model, unexpected), HOST, files[0].options)
    _check_missing(path, model, _missing_keys(model, {key for file in files for key in file.keys}, set(missing)))
    # These are usual: a decoder, a vision tower, an `lm_head`, a second copy of the embedding.
    if unused := [each.layer for each in weights if not each.uses]:
        files[0].checkpoint.evidence.append(f"{list_briefly(unused)}: no part of the text encoder, so not loaded.")
    return notices
