"""What `quantloader bench` runs: one linear layer, or the ten of a Wan block with the work between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .contenders import Linear

WAN_BLOCKS = {"wan-1.3b": (1536, 8960), "wan-14b": (5120, 13824)}  # Model width, feed-forward width.
HEAD_WIDTH = 128
TEXT_TOKENS = 512
VIDEO_TOKENS = 32_760  # Wan at 832x480, 81 frames.
LORA_RANK = 64


@dataclass(frozen=True)
class Workload:
    name: str
    shapes: tuple[tuple[int, int], ...]  # (outputs, inputs) of each linear layer. The first takes the input.
    forward: Callable[[Sequence[Linear], torch.Tensor], torch.Tensor]
    tokens: tuple[int, ...]


def single_layer(shape: tuple[int, int], tokens: Sequence[int]) -> Workload:
    return Workload(f"{shape[0]}x{shape[1]}", (shape,), lambda linears, x: linears[0](x), tuple(tokens))


def wan_block(width: int, hidden: int, tokens: Sequence[int]) -> Workload:
    if width % HEAD_WIDTH:
        raise ValueError(f"A Wan block's width must be a multiple of {HEAD_WIDTH}, not {width}.")
    shapes = ((width, width),) * 8 + ((hidden, width), (width, hidden))
    return Workload(f"Wan block {width}/{hidden}", shapes, _wan_forward, tuple(tokens))


def _attention(linears: Sequence[Linear], x: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
    query, key, value, output = linears
    parts = F.rms_norm(query(x), x.shape[1:], eps=1e-6), F.rms_norm(key(context), x.shape[1:], eps=1e-6), value(context)
    q, k, v = (part.unflatten(1, (-1, HEAD_WIDTH)).transpose(0, 1).unsqueeze(0) for part in parts)
    return output(F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1))


def _wan_forward(linears: Sequence[Linear], x: torch.Tensor) -> torch.Tensor:
    """Self-attention, attention to the text, and the feed-forward. Rotary embedding and modulation are left out."""
    # Every contender must see the same text, and only its size matters: the first video tokens stand in for it.
    text = x[torch.arange(TEXT_TOKENS, device=x.device) % len(x)]
    normed = F.layer_norm(x, x.shape[1:])
    x = x + _attention(linears[:4], normed, normed)
    x = x + _attention(linears[4:8], F.layer_norm(x, x.shape[1:]), text)
    return x + linears[9](F.gelu(linears[8](F.layer_norm(x, x.shape[1:])), approximate="tanh"))
