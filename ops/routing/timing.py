"""Which of the routes that passed their check is the fastest, for each length of input."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from .. import devices
from ..adapters.branch_call import BranchCall
from ..packed import PackedWeight
from .plans import Linear
from .samples import applied, repeated_input

SIZE_LIMITS = (128, 2048)  # Token counts at which the next size class begins.
_TIMED_TOKENS = (32, 512, 16384)
_TIMED_ELEMENTS = 1 << 26  # Bounds a timing's input and output.
_LARGEST_BATCH = 64  # A longer first axis holds frames, windows or pixels.

_ROUNDS, _REPEATS = 5, 3
_HEAD_START = 8_000_000  # GPU cycles, about 4 ms: enough for Python to queue a round's launches.
# Generous, for the hungriest route: bytes for each element of the input and output, and of the weight.
_ACTIVATION_BYTES, _WEIGHT_BYTES = 8, 8


def sample_tokens(shape: torch.Size) -> int:
    """The tokens of one sample of an input. ComfyUI batches as memory allows, and that must not change the route."""
    tokens = math.prod(shape[:-1])
    return tokens // shape[0] if len(shape) > 2 and shape[0] <= _LARGEST_BATCH else tokens


def size_class(tokens: int) -> int:
    return sum(tokens >= limit for limit in SIZE_LIMITS)


def timed_tokens(shape: tuple[int, int], free_bytes: float = math.inf) -> list[int] | None:
    """The token count that stands for each size class, or None if long inputs do not fit in `free_bytes`.

    On Windows, a card that is full spills into shared memory with no error, and the timing would be the bus's.
    """
    fewest = _TIMED_TOKENS[0]
    longest = min(_TIMED_TOKENS[-1], max(fewest, _TIMED_ELEMENTS // max(shape)))
    fitting = (free_bytes - _WEIGHT_BYTES * math.prod(shape)) / (_ACTIVATION_BYTES * sum(shape))
    if fitting < min(longest, SIZE_LIMITS[-1]):
        return None
    return [int(min(tokens, longest, fitting)) // fewest * fewest for tokens in _TIMED_TOKENS]


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """A GPU's own time for the call. In a model it has a long queue, which hides what Python takes to launch."""
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(_REPEATS):
            call()
        return (time.perf_counter() - began) / _REPEATS
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with devices.activate(device):
        torch.cuda._sleep(_HEAD_START)
        start.record()
        for _ in range(_REPEATS):
            call()
        stop.record()
        stop.synchronize()
    return start.elapsed_time(stop) / 1000 / _REPEATS


def contest(
    candidates: Mapping[str, Linear],
    exact: Linear,
    weight: PackedWeight,
    dtype: torch.dtype,
    token_counts: list[int],
    branch: BranchCall | None = None,
) -> dict[str, tuple[float, ...]]:
    """Each candidate's speed over the exact route's, at each token count."""
    device, bias = weight.qdata.device, weight.scale.new_zeros(weight.scheme.shape[0], dtype=dtype)
    found: dict[str, tuple[float, ...]] = dict.fromkeys(candidates, ())
    for tokens in token_counts:
        x = repeated_input(tokens, weight, dtype)
        calls = [partial(applied, linear, x, weight, bias, branch) for linear in (exact, *candidates.values())]
        # In turns, so that all see the same clock rate. The best round is the one that nothing disturbed.
        rounds = [[seconds(call, device) for call in calls] for _ in range(_ROUNDS)]
        baseline, *times = map(min, zip(*rounds, strict=True))
        for key, taken in zip(candidates, times, strict=True):
            found[key] += (round(baseline / max(taken, 1e-9), 3),)
    return found
