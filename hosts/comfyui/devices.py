"""The devices and the memory that ComfyUI was told to use."""

from __future__ import annotations

import comfy.model_management
import torch


def model_device() -> torch.device:
    return comfy.model_management.get_torch_device()


def text_encoder_device() -> torch.device:
    return comfy.model_management.text_encoder_device()


def quantizing_device() -> torch.device:
    """No GPU under --cpu. Other kinds of GPU than CUDA's lack the FP8 types."""
    device = model_device()
    return device if device.type == "cuda" else torch.device("cpu")
