"""The check after a load: each layer of the files is in the model, and each weight of the model is from the files.

ComfyUI only logs a tensor that it has no place for, and runs on empty memory where it found none.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from ...loaders.checkpoint import Notice
from ...loaders.errors import CheckpointError, list_briefly
from ..leftovers import Leftover, check_leftovers, is_never_run, left_out_notices, no_place_error
from .lazy_weights import LazyWeight
from .pruned_blocks import PLACEHOLDER

_BLOCK_NUMBER = re.compile(r"\.(\d+)\.")
_ENCODER_BLOCK = re.compile(r"(block|layer)s?\.\d+\.")
_NOT_FOR_PROMPTS = re.compile(r"(^|\.)(vision_model|visual|audio_model|(audio|multi_modal)_projector|lm_head)(\.|$)")
_TOKEN_TABLE = re.compile(r"\.(embed_tokens|shared|token_embedding|word_embeddings)$")
_PREFIX = re.compile(r"^(model\.diffusion_model|text_encoders)\.")  # In an all-in-one checkpoint.
_HOST = "ComfyUI"


def _endings(key: str) -> list[str]:
    """The key without none, one, or more of its first parts. ComfyUI puts prefixes of its own before a file's keys."""
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(len(parts) - 1)]


def _missing_block_weights(model: torch.nn.Module, keys: Collection[str], last_is_optional: bool) -> list[str]:
    """Only where the files hold the same weight for another block, so parts that ComfyUI renames are never listed."""
    file_keys = {_PREFIX.sub("", key) for key in keys}
    lists = {name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
    alike: dict[tuple[str, str], dict[int, str]] = {}
    for key, _ in model.named_parameters():
        found = _BLOCK_NUMBER.search(key)
        if found and key.endswith(".weight") and key[: found.start()] in lists:
            alike.setdefault((key[: found.start()], key[found.end() :]), {})[int(found[1])] = key
    missing = []
    for by_block in alike.values():
        absent = {number for number, key in by_block.items() if file_keys.isdisjoint(_endings(key))}
        if len(absent) < len(by_block):
            optional = {max(by_block)} if last_is_optional else set()
            missing += [(number, by_block[number]) for number in absent - optional]
    return [key for _, key in sorted(missing)]


def check_blocks(path: str, model: torch.nn.Module, keys: Collection[str], is_encoder: bool) -> None:
    """Raises for blocks that would run on empty memory.

    Some text encoders are published without their last block, whose output no model reads.
    """
    if missing := _missing_block_weights(model, keys, last_is_optional=is_encoder):
        cause = f"It is only a part of a model. Weights that were not found: {list_briefly(missing)}."
        remedy = "Check that you have all its parts in one folder, under their own names"
        remedy += ", and that the node's type suits it." if is_encoder else "."
        raise CheckpointError(path, cause, remedy)


def _take_key_lists(model: torch.nn.Module) -> tuple[list[str], list[str]]:
    """The missing and the unexpected keys of the model's loads, which our linear layers have kept hold of."""
    loads = {id(lists[0]): lists for module in model.modules() for lists in vars(module).pop("key_lists", ())}
    missing = [key for keys, _ in loads.values() for key in keys]
    return missing, [key for _, keys in loads.values() for key in keys]


def _layers_without_weights(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: layer for name, layer in model.named_modules() if getattr(layer, "is_missing", False)}


def _stored_weights(weights: Iterable[LazyWeight]) -> list[Leftover]:
    return [Leftover(each.path, f"{each.layer}.weight") for each in weights]


def _refuse_call(path: str, name: str, lacks: str, *_: object) -> None:
    cause = f"The model runs this layer, but the file has no {lacks} for it."
    raise CheckpointError(path, cause, "Check that the file is a whole model.", name or None)


def _guard_missing(path: str, model: torch.nn.Module, missing: Iterable[str]) -> list[Notice]:
    """Some models build parts that they never run, so a part that the file lacks fails only once it is called."""
    parameters = dict(model.named_parameters())
    keys = [key for key in missing if key in parameters] + [f"{name}.weight" for name in _layers_without_weights(model)]
    keys = sorted(set(keys), key=lambda key: (not key.endswith(".weight"), key))
    for key in keys:
        name, _, attribute = key.rpartition(".")
        model.get_submodule(name).register_forward_pre_hook(partial(_refuse_call, path, name, attribute))
    if not (needed := [key for key in keys if not is_never_run(key)]):
        return []
    message = f"{list_briefly(needed)}: in the model that ComfyUI built, but not in the file."
    return [Notice(message, "A run that needs it will stop. Check that the file is a whole model.")]


def check_diffusion_model(
    path: str, model: torch.nn.Module, weights: list[LazyWeight], left_behind: Collection[str], prefix: str
) -> list[Notice]:
    """Raises for a layer that is lost or not whole.

    weights: the file's quantized layers.
    left_behind: the keys that ComfyUI gave to no model.
    prefix: what the file has before this model's keys. Beside those, merging tools leave all sorts of things.
    """
    missing, unexpected = _take_key_lists(model)
    unused = _stored_weights(each for each in weights if not each.uses)
    keys = [*unexpected, *(key for key in left_behind if key.startswith(prefix))]
    own = {each.key.removeprefix(prefix): each for each in unused if each.key.startswith(prefix)}
    for key in keys:
        if not key.endswith((".comfy_quant", PLACEHOLDER)):
            own.setdefault(key.removeprefix(prefix), Leftover(path, key))
    notices = check_leftovers(own, model, _HOST)
    beside = [key for key in left_behind if key.endswith(".weight") and not key.startswith(prefix)]
    return notices + left_out_notices(beside, _HOST) + _guard_missing(path, model, missing)


def check_float_model(path: str, model: Any, shapes: Mapping[str, torch.Size], prefix: str) -> list[Notice]:
    """A file with nothing quantized loads wherever it does in stock, whose layers keep no lists of keys for us."""
    own = {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)}
    renamed = model.model_config.process_unet_state_dict({key: torch.empty(own[key], device="meta") for key in own})
    known = model.diffusion_model.state_dict().keys()
    unknown = [key for key in renamed if key not in known and key.endswith(".weight")]
    missing = [key for key, _ in model.diffusion_model.named_parameters() if key not in renamed]
    if unknown and not all(map(is_never_run, missing)):  # ComfyUI has translated names, and so these tell nothing.
        return []
    return left_out_notices(unknown, _HOST) + _guard_missing(path, model.diffusion_model, missing)


def _check_beside_codes(weights: Iterable[LazyWeight], unused: Iterable[str]) -> None:
    """Whatever lies beside a quantized weight is a part of its layer, such as a rotation or a second scale."""
    by_layer = {name: each for each in weights if each.uses for name in (each.layer, *_endings(each.layer))}
    for key in unused:
        layer, _, suffix = key.rpartition(".")
        if layer in by_layer and suffix not in ("weight", "bias", "comfy_quant"):
            raise no_place_error([Leftover(by_layer[layer].path, f"{by_layer[layer].layer}.{suffix}")], _HOST)


def _lost_block_tensors(model: torch.nn.Module, unexpected: Iterable[str]) -> list[str]:
    """Weights and biases of blocks that the model has. Each encoder's keys come without ComfyUI's prefix for it."""
    known = {ending for key, _ in model.named_parameters(remove_duplicate=False) for ending in _endings(key)}
    blocks = set(map(_block_of, known)) - {None}
    layers = (key for key in unexpected if key.endswith((".weight", ".bias")))
    return [key for key in layers if key not in known and _block_of(key) in blocks]


def _guard_encoder(path: str, model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Gives the layers that have no weight, but for those that a prompt does not need, such as towers and heads.

    A file may lack those, or hold them under names that ComfyUI does not read. They fail only once they are called.
    """
    idle = _layers_without_weights(model)
    if table := next(filter(_TOKEN_TABLE.search, idle), None):
        cause = f"It is only a part of a model. Its table of tokens, {table}, was not found."
        raise CheckpointError(path, cause, "Check that you have all its parts in one folder, under their own names.")
    for name in list(filter(_NOT_FOR_PROMPTS.search, idle)):
        refuse = partial(_refuse_call, path, name, "weight")
        idle.pop(name).register_forward_pre_hook(refuse)
        if name.endswith(".model.lm_head"):  # Most models multiply by it without calling it.
            vars(model.get_submodule(name.removesuffix(".model.lm_head")))["logits"] = refuse
    return idle


def check_text_encoder(path: str, model: torch.nn.Module, weights: list[LazyWeight]) -> list[str]:
    """Raises for a layer that is lost or not whole. Gives the quantized layers of parts that ComfyUI does not build.

    Those are usual: a decoder, a vision tower, an `lm_head`, a second copy of the embedding.
    """
    _, unexpected = _take_key_lists(model)
    _check_beside_codes(weights, unexpected)
    unused = [each for each in weights if not each.uses]
    blocks = {_block_of(f"{each.layer}.") for each in weights if each.uses} - {None}
    idle = _guard_encoder(path, model)
    empty = {(name.rpartition(".")[2], layer.weight.shape) for name, layer in idle.items()}
    empty = {each for each in empty if each[0] != "text_projection"}  # ComfyUI drops that of SDXL's CLIP-L.
    lost = _stored_weights(
        each
        for each in unused
        if _block_of(f"{each.layer}.") in blocks or (each.layer.rpartition(".")[2], each.shape) in empty
    )
    if lost := lost or [Leftover(path, key) for key in _lost_block_tensors(model, unexpected)]:
        raise no_place_error(lost, _HOST)
    return [each.layer for each in unused]


def _block_of(key: str) -> str | None:
    found = _ENCODER_BLOCK.search(key)
    return None if found is None else key[: found.end()]
