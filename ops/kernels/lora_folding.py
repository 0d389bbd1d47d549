"""The float16 weight that a kernel makes for one call, and a LoRA added to it.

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


def _find_gain(
    weight: PackedWeight, dequantize: Dequantize, largest_change: torch.Tensor | float = 0.0
) -> float | None:
    peak = float(torch.linalg.vector_norm(dequantize(weight, torch.bfloat16), torch.inf) + largest_change)
    if not 1e-20 < peak < math.inf:
        return None
    return 2.0 ** (_PEAK_EXPONENT - math.ceil(math.log2(peak)))


def fold_gains(call: Call[PackedWeight], dequantize: Dequantize) -> FoldGains | None:
    """None if the branch should stay beside the GEMM: the input is short, or the sum is not finite."""
    branch, device = call.branch, call.x.device
    if branch is None or not call.is_long:
        return None

    def find() -> FoldGains | None:
        down_peaks = call.unsmoothed_down().float().abs().amax(0, keepdim=True).clamp_min_(1e-30)
        up_gains = branch.gains.to(device) * down_peaks
        largest_change = (up_gains.abs().amax(0) * branch.up.to(device).float().abs().amax(1)).sum()
        gain = _find_gain(call.weight, dequantize, largest_change)
        return None if gain is None else FoldGains(gain, down_peaks.reciprocal(), up_gains * gain)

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


def scaled_weight(call: Call[PackedWeight], dequantize: Dequantize, room: int = 1) -> tuple[torch.Tensor, float]:
    """(weight + a long call's branch) * gain as float16, and the gain, which leaves `room` for its values to grow.

    Not bfloat16: kitchen's INT8 quantizer divides by a scale that it has rounded to the input's dtype. That would
    make whole rows up to 0.4% too large or small, which costs some pictures 15 dB.
    """
    weight, gains = call.weight, fold_gains(call, dequantize)
    if gains is not None:
        return fold_branch(call, dequantize, gains, gains.weight / room), gains.weight / room
    gain = call.prepare_once("gain", lambda: _find_gain(weight, dequantize))
    if gain is None:
        return dequantize(weight, torch.bfloat16), 1.0
    return dequantize(replace(weight, scale=weight.scale * (gain / room)), torch.float16), gain / room
