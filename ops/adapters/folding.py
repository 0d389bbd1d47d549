"""A LoRA added to the float weight that a route makes for each call anyway.

The sum is in float16, as in ComfyUI's own merge. In bfloat16, rounding would take most of a small LoRA out again.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from ..kernels.backend import Dequantize
from ..packed import PackedWeight
from .branch_call import FOLDED, BranchCall, at_step

_PEAK_EXPONENT = 10  # Where the weight's peak goes. That leaves float16 room for a rotation, which can grow it 16-fold.


class Folded(NamedTuple):
    values: torch.Tensor  # float16
    gain: float  # They have been multiplied by this.


class _Factors(NamedTuple):
    gain: float  # A power of two, which brings the whole sum into float16's range.
    down_gains: torch.Tensor  # [1, rank]. They bring each column of `down` to a peak of 1.
    up_gains: torch.Tensor  # [steps, rank]


def _factors(weight: PackedWeight, dequantize: Dequantize, branch: BranchCall) -> _Factors | None:
    device = weight.qdata.device
    down_peaks = branch.unsmoothed_down(device).float().abs().amax(0, keepdim=True).clamp_min_(1e-30)
    up_gains = branch.gains.to(device) * down_peaks
    largest_change = (up_gains.abs().amax(0) * branch.up.to(device).float().abs().amax(1)).sum()
    peak = float(torch.linalg.vector_norm(dequantize(weight, torch.bfloat16), torch.inf) + largest_change)
    if not 1e-20 < peak < math.inf:
        return None
    gain = 2.0 ** (_PEAK_EXPONENT - math.ceil(math.log2(peak)))
    return _Factors(gain, down_peaks.reciprocal(), up_gains * gain)


def _half_product(factor: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    return torch.mul(factor, gains, out=torch.empty_like(factor, dtype=torch.float16))


def folded_weight(weight: PackedWeight, dequantize: Dequantize, branch: BranchCall, rescaled: bool) -> Folded | None:
    """The patched weight, with a gain of 1 unless `rescaled`. None if the branch cannot be folded."""
    device = weight.qdata.device
    factors = branch.prepared(FOLDED, device, lambda: _factors(weight, dequantize, branch))
    if factors is None:
        return None
    gain = factors.gain if rescaled else 1.0
    values = dequantize(replace(weight, scale=weight.scale * gain) if rescaled else weight, torch.float16)
    down = _half_product(branch.unsmoothed_down(device), factors.down_gains)
    up = _half_product(branch.up.to(device), at_step(factors.up_gains, branch.step).t())
    branch.way = FOLDED
    return Folded(values.addmm_(up.t(), down.t(), alpha=gain / factors.gain), gain)
