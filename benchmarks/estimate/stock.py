"""A block as stock ComfyUI builds and loads it."""

from types import SimpleNamespace
from unittest import mock

import comfy.model_management
import comfy.ops
import torch

from support.fake_tensors import CUDA

from .blocks import Block, bias_of, linear_layers
from .files import File


def _operations(dtype: torch.dtype, is_quantized: bool) -> type:
    """ComfyUI's own choice, which asks the GPU what it can multiply."""
    config = SimpleNamespace(quant_config={"mixed_ops": True} if is_quantized else None)
    with mock.patch.object(comfy.model_management, "cpu_state", comfy.model_management.CPUState.GPU):
        return comfy.ops.pick_operations(dtype, dtype, CUDA, model_config=config)


def stock_block(block: Block, file: File | None, dtype: torch.dtype) -> torch.nn.Module:
    """Without a file, the 16-bit model. A LoRA changes no call here, since stock merges it into the weights."""
    module = block.build(_operations(dtype, file is not None), dtype)
    if file is not None:
        for layer in linear_layers(module).values():
            layer.load_state_dict(file.stored((layer.out_features, layer.in_features)) | bias_of(layer))
    return module.requires_grad_(False)
