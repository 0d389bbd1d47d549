"""The wrapper's model: its names, how weights get into it, and the error for a version that differs.

Its loader builds a model without weights and keeps the state dict in `patcher.model["sd"]`. Before every run, and
between the windows of a long video, its samplers call `load_weights`. That reads `sd[name]` once for each parameter,
casts and moves it, and stores `type(old_parameter)(value, requires_grad=False)`. With `patched_linear` set,
`force_offload` assigns meta parameters. Its own LoRA code touches only its own linear class, which we never use.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

SUPPORTED_VERSION = "1.4.7"

StateDict = dict[str, torch.Tensor]

# The loader sizes every block from these weights. Each has as many rows and columns as the two other tensors have rows.
SIZING_WEIGHTS = {
    "blocks.0.self_attn.k.weight": ("blocks.0.self_attn.k.bias", "patch_embedding.weight"),
    "blocks.0.ffn.2.weight": ("blocks.0.ffn.2.bias", "blocks.0.ffn.0.bias"),
}

_NEEDED_KEYS = (r"(^|\.)patch_embedding(\.0)?\.weight$", r"(^|\.)blocks\.0\.self_attn\.k\.weight$")
_ADD_ON_KEYS = r"(^|\.)(vace_blocks\.0\.after_proj|audio_proj\.proj1|ip_adapter\.to_v_ip|motion_attn\.k)\.weight$"
_FILE_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
_PATCH_PREFIX = "diffusion_model."
_COMPILED_MARK = "_orig_mod."
_CONTROL_INPUT, _CONTROL_CHANNELS = "expanded_patch_embedding", 32
_MERGED_KEYS = "quantloader_merged_keys"
_FUSER = re.compile(r"\bblocks\.(\d+)\.fuser_block\.")
_BLOCKS_PER_FUSER = 5
_AUDIO_PROJECTION = re.compile(r"^multitalk_audio_proj\.")


class WrapperError(RuntimeError):
    """The wrapper is absent, or is not one that we can work with."""


def require(condition: object, what_changed: str) -> None:
    if not condition:
        raise WrapperError(
            f"This ComfyUI-WanVideoWrapper works differently inside from version {SUPPORTED_VERSION}, the one that "
            f"quantloader supports: {what_changed}. Update quantloader, or install version {SUPPORTED_VERSION} of "
            "the wrapper."
        )


def mentions(function: Any, name: str) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and (name in code.co_names or name in code.co_consts)


def transformer_of(patcher: Any) -> torch.nn.Module:
    return patcher.model.diffusion_model


def is_whole_model(keys: Collection[str]) -> bool:
    """Whether a file has the tensors that the loader builds a model from."""
    return all(any(re.search(pattern, key) for key in keys) for pattern in _NEEDED_KEYS)


def is_add_on(keys: Collection[str]) -> bool:
    """Whether a file holds VACE, MultiTalk, Lynx or MTV-Crafter."""
    return any(re.search(_ADD_ON_KEYS, key) for key in keys)


def file_prefix(keys: Collection[str]) -> str:
    """To strip first. The wrapper does so only after it has renamed keys, and only if all its files have the same."""
    return next((prefix for prefix in _FILE_PREFIXES if any(key.startswith(prefix) for key in keys)), "")


def _original_name(key: str) -> str:
    """What Wan Animate or MultiTalk itself, and so a LoRA trained on it, calls a tensor that the wrapper renames."""
    key = _AUDIO_PROJECTION.sub("audio_proj.", key)
    return _FUSER.sub(lambda found: f"face_adapter.fuser_blocks.{int(found[1]) // _BLOCKS_PER_FUSER}.", key)


def names_in_file(key: str) -> list[str]:
    """What a checkpoint or a LoRA may call one of the model's tensors or layers."""
    return list(dict.fromkeys((key, _original_name(key))))


class UnderFileNames(torch.nn.Module):
    """Lists a transformer's layers and parameters as its checkpoint names them."""

    def __init__(self, transformer: torch.nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def named_modules(self, *_: Any, **__: Any) -> Any:
        return _rename(self.transformer.named_modules())

    def named_parameters(self, *_: Any, **__: Any) -> Any:
        return _rename(self.transformer.named_parameters())


def _rename(entries: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    return ((_original_name(name.replace(_COMPILED_MARK, "")), entry) for name, entry in entries)


def unpatched_tensors(patcher: Any) -> StateDict:
    """By the checkpoint's names. None are left once the wrapper's own loader has merged a LoRA."""
    return dict(_rename((state_dict_of(patcher) or {}).items()))


def offer_names_to_loras(_: torch.nn.Module, state_dict: StateDict, *__: Any) -> None:
    """A state dict hook. LoRA nodes match a file's keys against the state dict's, and drop the rest.

    They would miss Animate's own names, and compiled VACE blocks.
    """
    for key in [key for key in state_dict if _COMPILED_MARK in key]:
        state_dict[key.replace(_COMPILED_MARK, "")] = state_dict.pop(key)
    state_dict.update({_original_name(key): tensor for key, tensor in state_dict.items()})


def patches_for(patcher: Any, key: str) -> list[tuple[Any, ...]]:
    """ComfyUI's patches, except that a strength may be a list with a value for each step."""
    if has_control_lora(patcher):
        if key.startswith("patch_embedding."):
            return []
        key = key.replace(_CONTROL_INPUT, "patch_embedding")
    return [patch for name in names_in_file(key) for patch in patcher.patches.get(_PATCH_PREFIX + name, ())]


def has_control_lora(patcher: Any) -> bool:
    return bool(patcher.model["control_lora"])


def add_control_input(patcher: Any, tensors: StateDict) -> None:
    """For a control LoRA: a second input layer, with 16 more channels, which takes the patches of the first."""
    transformer: Any = transformer_of(patcher)
    setattr(transformer, _CONTROL_INPUT, copy.deepcopy(transformer.patch_embedding))
    weight = tensors["patch_embedding.weight"]
    tensors[f"{_CONTROL_INPUT}.weight"] = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, _CONTROL_CHANNELS - weight.shape[1]))
    tensors[f"{_CONTROL_INPUT}.bias"] = tensors["patch_embedding.bias"]
    patcher.model.is_patched = True  # Or the sampler would merge the LoRAs.


def _refuse_to_unpatch(*_: Any, **__: Any) -> NoReturn:
    """The sampler unmerges all LoRAs outside the control's steps. With its own loader it then crashes."""
    raise ValueError(
        "A control LoRA has to stay on for every step. Set start_percent to 0 and end_percent to 1 on the control's "
        "embeds."
    )


def note_merged_keys(patcher: Any) -> None:
    """Before the wrapper's loader merges its LoRAs, after which it forgets them."""
    vars(transformer_of(patcher))[_MERGED_KEYS] = set(patcher.patches)


def keys_patched_by_wrapper(transformer: torch.nn.Module) -> set[str]:
    """Of a 16-bit model: what its loader merged, and the layers that add a LoRA as they run."""
    unmerged = {f"{name}.weight" for name, module in transformer.named_modules() if hasattr(module, "lora_diff_0_0")}
    return unmerged.union(vars(transformer).get(_MERGED_KEYS, ()))


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Subclasses may compute anything. The wrapper's own stands in for the class that it names."""
    return getattr(module, "source_cls", type(module)) is torch.nn.Linear


def correct_widths(transformer: Any) -> None:
    """Cross-attention's k and v are built with a flag in place of their width."""
    for module in transformer.modules():
        if getattr(module, "in_features", None) is True:
            module.in_features = transformer.dim


def weight_shape(module: Any) -> tuple[int, ...]:
    """The shape that the model needs, after `correct_widths`."""
    is_linear = isinstance(module, torch.nn.Linear)
    return (module.out_features, module.in_features) if is_linear else tuple(module.weight.shape)


def loading_order(transformer: torch.nn.Module) -> list[str]:
    """The keys that `load_weights` asks for. Stand-In's and Uni3C's parameters arrive another way."""
    return [name for name, _ in transformer.named_parameters() if "loras" not in name and "uni3c" not in name]


def follows_file_dtype(key: str) -> bool:
    """Whether `load_weights` keeps this tensor in float32 just because it is given that."""
    return "norm" in key or "modulation" in key


def is_offloading(parameter: torch.Tensor) -> bool:
    """Whether assigning this parameter is `force_offload` dropping a weight."""
    return parameter.is_meta


def state_dict_of(patcher: Any) -> StateDict:
    return patcher.model["sd"]


def give_state_dict(patcher: Any, state_dict: StateDict) -> None:
    """Makes samplers load this patcher's weights from `state_dict`. Its clones go on sharing the transformer."""
    model = copy.copy(patcher.model)
    model.pipeline = model.pipeline | {"sd": state_dict}
    patcher.model = model
    if has_control_lora(patcher):
        patcher.unpatch_model = _refuse_to_unpatch
