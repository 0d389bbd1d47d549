"""The devices and the memory that ComfyUI was told to use."""

from __future__ import annotations

import comfy.model_management
import torch
from comfy.cli_args import args


def model_device() -> torch.device:
    return comfy.model_management.get_torch_device()


def text_encoder_device() -> torch.device:
    return comfy.model_management.text_encoder_device()


def quantizing_device() -> torch.device:
    """None of the cards under --cpu. Other kinds of GPU than CUDA's lack the FP8 types."""
    device = model_device()
    return device if device.type == "cuda" else torch.device("cpu")


def pinnable_bytes() -> float | None:
    """What ComfyUI would still pin. None under --disable-pinned-memory."""
    limit = getattr(comfy.model_management, "MAX_PINNED_MEMORY", 0)
    return limit - getattr(comfy.model_management, "TOTAL_PINNED_MEMORY", 0) if limit > 0 else None


def may_overlap_transfers() -> bool:
    """False under --disable-async-offload."""
    return not getattr(args, "disable_async_offload", False)
