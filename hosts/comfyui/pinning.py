"""Pinned RAM, within ComfyUI's limit and the free memory, and what ComfyUI was told about transfers."""

from __future__ import annotations

import mmap

import comfy.model_management
import psutil
import torch
from comfy.cli_args import args
from comfy_kitchen.float_utils import roundup

# Pinned memory cannot be paged out, so leave enough for the text encoder, the VAE and the frames.
_SPARE_BYTES = 4 * 2**30
_SPARE_SHARE = 0.2


class PinningFailed(RuntimeError):
    """No more memory can be pinned. Nothing is left half-done."""


def _spare_ram() -> float:
    memory = psutil.virtual_memory()
    return memory.available - max(_SPARE_BYTES, _SPARE_SHARE * memory.total)


def allocate_pinned(size: int) -> torch.Tensor:
    """Through ComfyUI, which counts it. Torch's allocator rounds up to a power of two, and never gives memory back."""
    host = comfy.model_management
    size = roundup(size, mmap.PAGESIZE)
    if size > host.MAX_PINNED_MEMORY - host.TOTAL_PINNED_MEMORY:
        raise PinningFailed("ComfyUI's limit for pinned memory is reached")
    if size > _spare_ram():
        raise PinningFailed("too little RAM is free")
    spare = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
    start = -spare.data_ptr() % mmap.PAGESIZE  # Whole pages, so that no other buffer shares one.
    memory = spare[start : start + size]
    if not host.pin_memory(memory):
        raise PinningFailed("the driver refused")
    return memory


def unpin(memory: torch.Tensor) -> None:
    """For what `allocate_pinned` gave, once no copy is reading it."""
    comfy.model_management.unpin_memory(memory)


def may_pin() -> bool:
    return not args.disable_pinned_memory


def may_overlap_transfers() -> bool:
    return not args.disable_async_offload
