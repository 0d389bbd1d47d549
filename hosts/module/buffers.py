"""Buffers that no checkpoint holds, in a module that was built on the meta device."""

from __future__ import annotations

import copy

import torch
from torch import nn


def empty_unsaved_buffers(module: nn.Module) -> list[str]:
    saved = module.state_dict(keep_vars=True)
    return [key for key, buffer in module.named_buffers(remove_duplicate=False) if buffer.is_meta and key not in saved]


def rebuilt_buffer(module: nn.Module, key: str) -> torch.Tensor | None:
    """The value of a buffer that no file holds, such as RoPE's frequencies, if the model can work it out.

    transformers' models do that in `_init_weights`. It runs on a copy, over two different fills to prove that it wrote.
    """
    *path, attribute = key.split(".")
    lineage = [module.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
    initialize = next(filter(None, (getattr(each, "_init_weights", None) for each in lineage)), None)
    if initialize is None or not all(parameter.is_meta for parameter in lineage[0].parameters()):
        return None
    results = []
    for fill in (0, 1):
        owner = copy.deepcopy(lineage[0])
        setattr(owner, attribute, torch.full_like(getattr(owner, attribute), fill, device="cpu"))
        initialize(owner)
        results.append(getattr(owner, attribute))
    return results[0] if not results[0].is_meta and torch.equal(*results) else None
