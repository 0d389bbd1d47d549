"""Finds weights that a built model's blocks need and its files lack. ComfyUI logs those, and runs on empty memory."""

from __future__ import annotations

import re
from collections.abc import Collection

import torch

_BLOCK_NUMBER = re.compile(r"\.(\d+)\.")
_MODEL_PREFIX = "model.diffusion_model."


def _is_in_file(key: str, file_keys: Collection[str]) -> bool:
    """ComfyUI puts prefixes of its own before a file's keys."""
    parts = key.split(".")
    return any(".".join(parts[start:]) in file_keys for start in range(len(parts) - 1))


def missing_block_weights(model: torch.nn.Module, keys: Collection[str], last_is_optional: bool) -> list[str]:
    """Only where the files hold the same weight for another block, so parts that ComfyUI renames are never listed.

    `last_is_optional`: some text encoders are published without their last block, whose output no model reads.
    """
    file_keys = {key.removeprefix(_MODEL_PREFIX) for key in keys}
    lists = {name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
    alike: dict[tuple[str, str], dict[int, str]] = {}
    for key, _ in model.named_parameters():
        found = _BLOCK_NUMBER.search(key)
        if found and key.endswith(".weight") and key[: found.start()] in lists:
            alike.setdefault((key[: found.start()], key[found.end() :]), {})[int(found[1])] = key
    missing = []
    for by_block in alike.values():
        absent = {number for number, key in by_block.items() if not _is_in_file(key, file_keys)}
        if len(absent) < len(by_block):
            optional = {max(by_block)} if last_is_optional else set()
            missing += [(number, by_block[number]) for number in absent - optional]
    return [key for _, key in sorted(missing)]
