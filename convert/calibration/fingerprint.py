"""Tells two models of the same shapes apart, such as Wan 2.2's pair, by a few of their biases and norms.

A hash would not do. Quantizing leaves these values alone but for their dtype, and a calibration that was recorded on
an FP8 file must still fit the 16-bit one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...ops.formats import FP8_DTYPES

Fingerprint = Mapping[str, torch.Tensor]  # The first values of some vectors, by key.

_VECTORS, _VALUES = 64, 64
_SUFFIXES = (".bias", ".weight", ".scale")
_BFLOAT16_STEP = 2.0**-7
_LEAST_AGREEMENT = 0.8


def fingerprint_of(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    keys = sorted(
        key
        for key, tensor in tensors.items()
        if key.endswith(_SUFFIXES) and tensor.dim() == 1 and tensor.is_floating_point() and not tensor.is_meta
    )
    spaced = keys[:: max(1, -(-len(keys) // _VECTORS))]
    return {key: first_values(tensors[key]) for key in spaced}


def first_values(vector: torch.Tensor) -> torch.Tensor:
    return vector.detach()[:_VALUES].to("cpu", torch.float32, copy=True)


def are_different_models(one: Fingerprint, other: Fingerprint) -> bool:
    """False also where there is nothing to compare."""
    keys = [key for key in one if key in other and one[key].shape == other[key].shape]
    if not keys:
        return False
    ours, theirs = (torch.cat([values[key] for key in keys]) for values in (one, other))
    agree = torch.isclose(ours, theirs, rtol=_BFLOAT16_STEP, atol=torch.finfo(torch.float16).tiny)
    for dtype in FP8_DTYPES.values():  # Some files and loaders cast even these.
        agree |= (ours.to(dtype).float() == theirs) | (theirs.to(dtype).float() == ours)
    return agree.float().mean().item() < _LEAST_AGREEMENT
