"""The check after a load: each layer of the file is in the model, and each weight of the model is from the file.

ComfyUI only logs a tensor that it has no place for, and runs on empty memory where it found none.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch

from ...loaders.checkpoint import Notice
from ...loaders.errors import CheckpointError, list_briefly
from ..spare_layers import Leftover, check_leftovers, is_never_run, left_out_notices
from .files import LoadedFile

HOST = "ComfyUI"
_IN_BLOCK = re.compile(r"(block|layer|refiner)s?\.\d+\.")


def take_key_lists(model: torch.nn.Module) -> tuple[list[str], list[str]]:
    """The missing and the unexpected keys of the model's loads, which our linear layers have kept hold of."""
    loads = {id(lists[0]): lists for module in model.modules() for lists in vars(module).pop("key_lists", ())}
    missing = [key for keys, _ in loads.values() for key in keys]
    return missing, [key for _, keys in loads.values() for key in keys]


def unloaded_weights(model: torch.nn.Module) -> list[str]:
    """Our layers give themselves zeros for these, so they are in no list of missing keys."""
    return [f"{name}.weight" for name, layer in model.named_modules() if getattr(layer, "is_missing", False)]


def partial_model_error(path: str, missing: list[str], advice: str = "") -> CheckpointError:
    cause = f"It is only a part of a model. Weights that were not found: {list_briefly(missing)}."
    remedy = f"Check that you have all its parts in one folder, under their own names{advice}."
    return CheckpointError(path, cause, remedy)


def refuse_call(path: str, key: str, *_: object) -> None:
    name, _dot, attribute = key.rpartition(".")
    cause = f"The model runs this layer, but the file has no {attribute} for it."
    raise CheckpointError(path, cause, "Check that the file is a whole model.", name or None)


def guard_missing(path: str, model: torch.nn.Module, keys: Iterable[str]) -> None:
    """Some models build parts that they never run, so a part that the file lacks fails only once it is called."""
    for key in sorted(keys, key=lambda key: not key.endswith(".weight")):
        model.get_submodule(key.rpartition(".")[0]).register_forward_pre_hook(partial(refuse_call, path, key))


def _check_missing(path: str, model: torch.nn.Module, missing: Collection[str]) -> list[Notice]:
    keys = [key for key, _ in model.named_parameters() if key in missing]
    needed = [key for key in keys if not is_never_run(key)]
    if in_blocks := list(filter(_IN_BLOCK.search, needed)):  # A block may use a weight without calling its module.
        raise partial_model_error(path, in_blocks)
    guard_missing(path, model, keys)
    if not needed:
        return []
    message = f"{list_briefly(needed)}: in the model that ComfyUI built, but not in the file."
    return [Notice(message, "Check that the file is a whole model.")]


def check_quantized_model(file: LoadedFile, model: torch.nn.Module) -> list[Notice]:
    """Raises for a layer that is lost or not whole."""
    path, prefix, (missing, unexpected) = file.path, file.model_prefix, take_key_lists(model)
    unused = [f"{each.layer}.weight" for each in file.weights if not each.uses]
    stored = dict.fromkeys([*unused, *(key for key in file.state if key.startswith(prefix))])
    leftovers = {key.removeprefix(prefix): Leftover(path, key) for key in stored}
    leftovers |= {key: Leftover(path, prefix + key) for key in unexpected}
    # Text and indices. The reader has refused any codes that it does not know.
    markers = {key for key, tensor in file.shown.items() if not tensor.is_floating_point()}
    leftovers = {key: each for key, each in leftovers.items() if each.key not in markers}
    notices = check_leftovers(leftovers, model, HOST, file.options)
    # Beside a model's prefix, merging tools leave all sorts of floats.
    beside = [key for key in file.state if key.endswith(".weight") and key not in stored]
    return notices + left_out_notices(beside, HOST) + _check_missing(path, model, {*missing, *unloaded_weights(model)})


def check_float_model(file: LoadedFile, model: Any) -> list[Notice]:
    """A file with nothing quantized gets stock's layers, which keep no lists of keys."""
    path, prefix = file.path, file.model_prefix
    own = {key.removeprefix(prefix): tensor for key, tensor in file.shown.items() if key.startswith(prefix)}
    renamed = model.model_config.process_unet_state_dict(own)
    known = model.diffusion_model.state_dict().keys()
    unknown = [key for key in renamed if key not in known and key.endswith(".weight")]
    if len(unknown) > sum(key in known and key.endswith(".weight") for key in renamed):
        return []  # The file has another library's names, which ComfyUI has translated.
    leftovers = {key: Leftover(path, prefix + key) for key in unknown}
    notices = check_leftovers(leftovers, model.diffusion_model, HOST, file.options)
    return notices + _check_missing(path, model.diffusion_model, known - renamed.keys())
