"""Time and peak memory of a call, on any device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import TypeVar

import torch

Key = TypeVar("Key")
Call = Callable[[], object]
Clock = Callable[[], float]

CLOCKS: dict[str, Clock] = {"wall": time.perf_counter, "cpu": time.process_time}
SAMPLE_SECONDS = 0.02  # Quick calls are repeated for this long, to drown the clock's step and a GPU's launch delay.


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        backend = getattr(torch, device.type)
        backend.synchronize(*(() if device.type == "mps" else (device,)))


def _sample(call: Call, count: int, device: torch.device, clock: Clock) -> float:
    _synchronize(device)
    start = clock()
    for _ in range(count):
        call()
    _synchronize(device)
    return (clock() - start) / count


def median_seconds(
    calls: Mapping[Key, Call], device: torch.device, repeats: int, clock: Clock = time.perf_counter
) -> dict[Key, float]:
    """The calls take turns, so that heat and other programs slow them all alike. Each must have run once before."""
    counts = {
        key: max(1, round(SAMPLE_SECONDS / _sample(call, 1, device, time.perf_counter))) for key, call in calls.items()
    }
    rounds = [{key: _sample(call, counts[key], device, clock) for key, call in calls.items()} for _ in range(repeats)]
    return {key: statistics.median(sample[key] for sample in rounds) for key in calls}


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """The most that torch's allocator held for the call, its result included. None if the device does not tell."""
    if device.type == "cpu":
        # The CPU allocator keeps no statistics, but reports each allocation to a profiler.
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        return max(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))
    backend = getattr(torch, device.type)
    if not hasattr(backend, "reset_peak_memory_stats"):
        return None
    backend.reset_peak_memory_stats(device)
    before = backend.memory_allocated(device)
    call()
    return backend.max_memory_allocated(device) - before
