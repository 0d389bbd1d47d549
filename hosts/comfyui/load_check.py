"""The check after a load: each layer of the files is in the model, and each weight of the model is from the files.

ComfyUI only logs a tensor that it has no place for, and runs on empty memory where it found none.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import partial

import torch

from ...loaders.checkpoint import Notice
from ...loaders.errors import CheckpointError, list_briefly
from ...ops.packed import PackedWeight
from .lazy_weights import LazyWeight

_BLOCK_NUMBER = re.compile(r"\.(\d+)\.")
_ENCODER_BLOCK = re.compile(r"(block|layer)s?\.\d+\.")
_VISION_TOWER = re.compile(r"(^|\.)(vision_model|visual)\.")
_MODEL_PREFIX = "model.diffusion_model."
# Published files hold these, and ComfyUI's own loader runs those files without them.
_NEVER_RUN = re.compile(r"(^|\.)(fps_embedding|fps_projection|norm_final|(video|audio)_embeddings_connector)\.")
_NO_PLACE = "Update ComfyUI, or use a version of the model that was made for it."


def _endings(key: str) -> list[str]:
    """The key without none, one, or more of its first parts. ComfyUI puts prefixes of its own before a file's keys."""
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(len(parts) - 1)]


def _missing_block_weights(model: torch.nn.Module, keys: Collection[str], last_is_optional: bool) -> list[str]:
    """Only where the files hold the same weight for another block, so parts that ComfyUI renames are never listed."""
    file_keys = {key.removeprefix(_MODEL_PREFIX) for key in keys}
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


def _has_scales(weight: LazyWeight) -> bool:
    """A weight that was simply cast to FP8 declares nothing, and is treated like any float tensor."""
    stored = weight.stored
    if not isinstance(stored, PackedWeight) or stored.block_scale is not None or stored.scheme.format.gguf:
        return True
    return not bool((stored.scale == 1).all())


def _lost_layer(lost: list[LazyWeight]) -> CheckpointError:
    others = f" The same holds for {len(lost) - 1} more." if len(lost) > 1 else ""
    cause = f"It is quantized in the file, but the model that ComfyUI built has no place for it.{others}"
    return CheckpointError(lost[0].path, cause, _NO_PLACE, lost[0].layer)


def _check_beside_codes(weights: Iterable[LazyWeight], unused: Iterable[str]) -> None:
    """Whatever lies beside a quantized weight is a part of its layer, such as a rotation or a second scale."""
    by_layer = {name: each for each in weights if each.uses for name in (each.layer, *_endings(each.layer))}
    for key in unused:
        layer, _, suffix = key.rpartition(".")
        if layer in by_layer and suffix not in ("weight", "bias", "comfy_quant"):
            cause = f"Its tensor {suffix} has no place in the model that ComfyUI built, and cannot be left out."
            raise CheckpointError(by_layer[layer].path, cause, _NO_PLACE, by_layer[layer].layer)


def _refuse_call(path: str, name: str, *_: object) -> None:
    cause = "The model runs this layer, but the file has no weight for it."
    raise CheckpointError(path, cause, "Check that the file is a whole model.", name)


def check_diffusion_model(
    path: str, model: torch.nn.Module, weights: list[LazyWeight], left_behind: Iterable[str], is_declared: bool
) -> list[Notice]:
    """Raises for a layer that is lost or not whole. Gives notices of float tensors that ComfyUI has no use for.

    weights: the file's quantized layers for this model.
    left_behind: keys that ComfyUI dropped as it renamed the rest.
    is_declared: the file has these layers quantized. False if they were quantized while loading.
    """
    missing, unexpected = _take_key_lists(model)
    lost = [each for each in weights if not each.uses and not _NEVER_RUN.search(f"{each.layer}.")]
    if is_declared and (declared := list(filter(_has_scales, lost))):
        raise _lost_layer(declared)
    unused = [key for key in (*unexpected, *left_behind) if "." in key and not key.endswith(".comfy_quant")]
    _check_beside_codes(weights, unused)
    parameters = dict(model.named_parameters())
    empty = [key for key in missing if key in parameters and not _NEVER_RUN.search(key)]
    idle = _layers_without_weights(model)
    for name in (key.removesuffix(".weight") for key in empty if key.endswith(".weight")):
        if hasattr(module := model.get_submodule(name), "comfy_cast_weights"):  # ComfyUI gives those no first values.
            idle[name] = module
    for name, layer in idle.items():  # Some models build layers that they never run.
        layer.register_forward_pre_hook(partial(_refuse_call, path, name))

    notices = []
    if unused := [key for key in unused if not _NEVER_RUN.search(key)] or [each.layer for each in lost]:
        message = f"{list_briefly(unused)}: not loaded, since the model that ComfyUI built has no such part."
        notices.append(Notice(message, "ComfyUI's own loader leaves them out too. An update of it may use them."))
    if empty := [key for key in empty if key.rpartition(".")[0] not in idle]:
        message = f"{list_briefly(empty)}: in the model that ComfyUI built, but not in the file."
        notices.append(Notice(message, "If the result is poor, check that the file is a whole model."))
    return notices


def check_text_encoder(path: str, model: torch.nn.Module, weights: list[LazyWeight]) -> list[str]:
    """Raises for a layer that is lost or not whole. Gives the quantized layers of parts that ComfyUI does not build.

    Those are usual: a decoder, a vision tower, an `lm_head`, a second copy of the embedding.
    """
    _, unexpected = _take_key_lists(model)
    _check_beside_codes(weights, unexpected)
    unused = [each for each in weights if not each.uses]
    blocks = {_block_of(f"{each.layer}.") for each in weights if each.uses} - {None}
    idle = _layers_without_weights(model)
    # Text needs no vision tower, so a file may lack it, or hold it under a name that ComfyUI does not read.
    for name in [name for name in idle if _VISION_TOWER.search(name)]:
        idle.pop(name).register_forward_pre_hook(partial(_refuse_call, path, name))
    empty = {(name.rpartition(".")[2], layer.weight.shape) for name, layer in idle.items()}
    empty = {each for each in empty if each[0] != "text_projection"}  # ComfyUI drops that of SDXL's CLIP-L.
    lost = [
        each
        for each in unused
        if _block_of(f"{each.layer}.") in blocks or (each.layer.rpartition(".")[2], each.shape) in empty
    ]
    if lost:
        raise _lost_layer(lost)
    return [each.layer for each in unused]


def _block_of(key: str) -> str | None:
    found = _ENCODER_BLOCK.search(key)
    return None if found is None else key[: found.end()]
