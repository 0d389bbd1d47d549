"""Notices when ComfyUI runs a model or a text encoder, and which of its layers are patched then."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP

from ..model_reports import NoteUse, layer_names
from .patches import has_effect


def module_of_model(patcher: Any) -> torch.nn.Module:
    return patcher.model


def module_of_clip(clip: Any) -> torch.nn.Module:
    return clip.patcher.model


def _patched_layers(patcher: Any) -> set[str]:
    keys = {key for key, patches in patcher.patches.items() if any(map(has_effect, patches))}
    return layer_names(keys.union(*patcher.hook_patches.values()))


def after_sampling(patcher: Any, _is_new: Callable[[], bool], note: NoteUse) -> None:
    """For the patcher and its clones, after a failed or cancelled run too."""

    def sampled(clone: Any) -> None:
        note(clone.model, _patched_layers(clone))

    patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, "quantloader", sampled)


def when_encoding(clip: Any, is_new: Callable[[], bool], note: NoteUse) -> None:
    """ComfyUI has no callback for it, but encoding and generating both start by looking up their tokens."""
    encoder = weakref.ref(module_of_clip(clip))  # A cycle would keep its memory until the next garbage collection.

    def looking_up(*_: Any) -> None:
        if not is_new():
            return
        model: Any = encoder()
        for clone in comfy.model_management.loaded_models():
            if clone is not None and clone.model is model:
                note(model, _patched_layers(clone))

    for module in module_of_clip(clip).modules():
        if isinstance(module, torch.nn.Embedding):
            module.register_forward_pre_hook(torch.compiler.disable(looking_up))
