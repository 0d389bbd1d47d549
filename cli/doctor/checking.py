"""Inputs of any length whose float64 truth is cheap, and the judging of a result against it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from ...ops import devices
from ...ops.select import timing
from ..bench.measure import median_seconds

# A long input is this many tokens over and over. It is a prime, so a tile in the wrong place holds other tokens.
PERIOD = 127
ROUNDING_ONLY_DB = 42.0  # A few roundings to bfloat16 leave about 50.
MARGIN_DB = 3.0  # Under a kernel's usual accuracy. Truncating where it should round costs 6.

_WORST_OVER_MEAN = 10.0  # How much larger one element's error may be than the mean that is allowed.
_COMPARED_ELEMENTS = 1 << 24
_ROUNDS = 3
# Generous: bytes for each element of a layer's input and output, and of its weight.
_ACTIVATION_BYTES, _WEIGHT_BYTES = 8, 12


class WrongResult(Exception):
    pass


def distinct_tokens(width: int, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Gaussian, so that rounding is tested too, and of different sizes, so that each needs its own scale."""
    sizes = 2.0 ** torch.randint(-2, 2, (PERIOD, 1), generator=generator)
    return (torch.randn((PERIOD, width), generator=generator) * sizes).to(dtype)


def repeated(rows: torch.Tensor, count: int, device: torch.device) -> torch.Tensor:
    return rows.to(device).repeat(-(-count // len(rows)), 1)[:count]


def fitting_tokens(wanted: int, shape: Sequence[int], device: torch.device) -> int:
    """Fewer if the card is short of room. Windows would spill into shared memory, and we would time the bus."""
    room = (devices.free_bytes(device) - _WEIGHT_BYTES * math.prod(shape)) / (_ACTIVATION_BYTES * sum(shape))
    if room < min(wanted, timing.SIZE_LIMITS[-1]):
        raise MemoryError("too little of the card's memory is free")
    return wanted if wanted <= room else int(room) // 128 * 128


def judge(result: torch.Tensor, truth: torch.Tensor, typical: torch.Tensor, least_db: float, what: str) -> float:
    """The accuracy in dB of a result whose rows should repeat `truth`. Raises if it, or one element, is too far off.

    Errors count as shares of `typical`, the size that each element of `truth` might have had.
    """
    truth, typical = (each.float().to(result.device) for each in (truth, typical.expand_as(truth)))
    step = max(1, _COMPARED_ELEMENTS // truth.numel()) * len(truth)
    squares = worst = 0.0
    for part in result.split(step):
        rows = torch.arange(len(part), device=result.device) % len(truth)
        errors = truth[rows].sub_(part).div_(typical[rows]).abs_()
        if not errors.isfinite().all():
            raise WrongResult(f"{what}: the result holds NaN or infinity")
        worst, squares = max(worst, float(errors.max())), squares + float(errors.square_().sum())
    mean, allowed = math.sqrt(squares / result.numel()), 10 ** (-least_db / 20)
    if mean > allowed:
        raise WrongResult(f"{what}: off by {mean:.1%} on average, where {allowed:.1%} is allowed")
    if worst > _WORST_OVER_MEAN * allowed:
        raise WrongResult(f"{what}: right on average, but off by {worst:.0%} in places")
    return -20 * math.log10(max(mean, 1e-10))


def seconds_each(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """The calls take turns, so that all see the same clock rate. Each must have run once before."""
    if device.type != "cuda":
        return list(median_seconds(dict(enumerate(calls)), device, _ROUNDS).values())
    rounds = [[timing.seconds(call, device) for call in calls] for _ in range(_ROUNDS)]
    return [max(min(times), 1e-9) for times in zip(*rounds, strict=True)]
