"""Knows a sampling that a calibration holds already, by what went into it.

The layers' inputs would not do: their last bits change with batching, and so with the free memory.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np
import torch

_BITS = 64
_SAMPLED_VALUES = 4096
_MOST_FLIPS = 4  # A difference of 5% flips one bit on average, and another seed 32.


def _direction(tensor: torch.Tensor) -> str:
    """The signs of its products with fixed random vectors. Two tensors differ in angle / 180 degrees of them."""
    values = tensor.detach().flatten()[:: -(-tensor.numel() // _SAMPLED_VALUES) or 1].to("cpu", torch.float32)
    vectors = torch.randn(_BITS, len(values), generator=torch.Generator().manual_seed(0), device="cpu")
    return np.packbits((vectors @ values > 0).numpy()).tobytes().hex()


def signature(texts: Iterable[torch.Tensor], latents: Iterable[torch.Tensor]) -> str:
    """texts: the encoded prompts, which repeat exactly. latents: the noise and any pictures, which nearly do."""
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.detach().to("cpu", torch.float32).numpy().tobytes())
    return "-".join([digest.hexdigest()[:16], *map(_direction, latents)])


def is_repeat(one: str, other: str) -> bool:
    (text, *latents), (other_text, *other_latents) = one.split("-"), other.split("-")
    if text != other_text or len(latents) != len(other_latents):
        return False
    flips = ((int(a, 16) ^ int(b, 16)).bit_count() for a, b in zip(latents, other_latents, strict=True))
    return max(flips, default=0) <= _MOST_FLIPS
