"""ComfyUI's own transformer blocks, at the sizes of real models."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from comfy.ldm.flux.layers import DoubleStreamBlock
from comfy.ldm.minimax.model import DiTBlock
from comfy.ldm.wan.model import WanAttentionBlock

from support.fake_layers import empty
from support.fake_tensors import CUDA

TEXT_TOKENS = 512
VIDEO_TOKENS = 32760  # 81 frames of 832x480.
IMAGE_TOKENS = 4096  # 1024x1024.
H3_TOKENS = 60000
_HEAD = 128


class Block(NamedTuple):
    build: Callable[[Any, torch.dtype], torch.nn.Module]  # From ComfyUI's `operations` and the model's dtype.
    inputs: Callable[[torch.dtype], tuple[torch.Tensor, ...]]
    is_video: bool


def _wan(operations: Any, dtype: torch.dtype) -> torch.nn.Module:
    settings = {"operations": operations, "device": CUDA, "dtype": dtype}
    return WanAttentionBlock("t2v_cross_attn", 5120, 13824, 40, cross_attn_norm=True, operation_settings=settings)


def _wan_inputs(dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    rotations = empty(1, VIDEO_TOKENS, 1, _HEAD // 2, 2, 2, dtype=torch.float32)
    video, text = empty(1, VIDEO_TOKENS, 5120, dtype=dtype), empty(1, TEXT_TOKENS, 5120, dtype=dtype)
    return video, empty(1, 1, 6, 5120, dtype=dtype), rotations, text


def _flux(operations: Any, dtype: torch.dtype) -> torch.nn.Module:
    return DoubleStreamBlock(3072, 24, 4.0, qkv_bias=True, dtype=dtype, device=CUDA, operations=operations)


def _flux_inputs(dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    rotations = empty(1, 1, TEXT_TOKENS + IMAGE_TOKENS, _HEAD // 2, 2, 2, dtype=torch.float32)
    image, text = empty(1, IMAGE_TOKENS, 3072, dtype=dtype), empty(1, TEXT_TOKENS, 3072, dtype=dtype)
    return image, text, empty(1, 3072, dtype=dtype), rotations


def _h3(operations: Any, dtype: torch.dtype) -> torch.nn.Module:
    return DiTBlock(5376, 56, _HEAD, 14336, 2688, 1e-5, 1e-5, dtype=dtype, device=CUDA, operations=operations)


def _h3_inputs(dtype: torch.dtype) -> tuple[Any, ...]:
    rotations = empty(1, H3_TOKENS, 1, 48, 2, 2, dtype=dtype)
    return empty(H3_TOKENS, 5376, dtype=dtype), empty(1, 2688, dtype=dtype), [(0, H3_TOKENS, 0)], rotations


BLOCKS = {
    "wan": Block(_wan, _wan_inputs, is_video=True),
    "flux": Block(_flux, _flux_inputs, is_video=False),
    "h3": Block(_h3, _h3_inputs, is_video=True),
}


def linear_layers(block: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: layer for name, layer in block.named_modules() if hasattr(layer, "in_features")}


def bias_of(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {} if layer.bias is None else {"bias": layer.bias}
