"""A LoRA added to the float weight that a kernel makes for each call anyway.

The sum is in float16, as in ComfyUI's own merge. In bfloat16, rounding would take most of a small LoRA out again.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from ..lora.side_branch import at_step
from ..packed import PackedWeight
from .backend import Dequantize
from .call import FOLDED, Call

_PEAK_EXPONENT = 10  # Where the weight's peak goes. That leaves float16 room for a rotation, which can grow it 16-fold.


class FoldGains(NamedTuple):
    """They keep each step of the sum within float16's range."""

    weight: float  # A power of two, for the whole sum.
    down: torch.Tensor  # [1, rank]. They bring each column of `down` to a peak of 1.
    up: torch.Tensor  # [steps, rank]


def fold_gains(call: Call[PackedWeight], dequantize: Dequantize) -> FoldGains | None:
    """None if the branch should stay beside the GEMM: the input is short, or the sum is not finite."""
    branch, device = call.branch, call.x.device
    if branch is None or not call.is_long:
        return None

    def find() -> FoldGains | None:
        down_peaks = call.unsmoothed_down().float().abs().amax(0, keepdim=True).clamp_min_(1e-30)
        up_gains = branch.gains.to(device) * down_peaks
        largest_change = (up_gains.abs().amax(0) * branch.up.to(device).float().abs().amax(1)).sum()
        peak = float(torch.linalg.vector_norm(dequantize(call.weight, torch.bfloat16), torch.inf) + largest_change)
        if not 1e-20 < peak < math.inf:
            return None
        gain = 2.0 ** (_PEAK_EXPONENT - math.ceil(math.log2(peak)))
        return FoldGains(gain, down_peaks.reciprocal(), up_gains * gain)

    return call.prepare_once(FOLDED, find)


def half_product(factor: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """`factor * gains`, worked out in float32 and stored as float16."""
    return torch.mul(factor, gains, out=torch.empty_like(factor, dtype=torch.float16))


def fold_branch(call: Call[PackedWeight], dequantize: Dequantize, gains: FoldGains, gain: float) -> torch.Tensor:
    """(weight + branch) * gain, as float16 [N, K]."""
    weight, branch = call.weight, call.branch
    assert branch is not None
    values = dequantize(weight if gain == 1 else replace(weight, scale=weight.scale * gain), torch.float16)
    down = half_product(call.unsmoothed_down(), gains.down)
    up = half_product(branch.up.to(values.device), at_step(gains.up, branch.step).t())
    call.lora_way = FOLDED
    return values.addmm_(up.t(), down.t(), alpha=gain / gains.weight)
