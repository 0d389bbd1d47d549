"""Time and peak memory of a call, on any device."""

from __future__ import annotations

import os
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


def _elapsed(call: Call, count: int, device: torch.device, clock: Clock) -> float:
    _synchronize(device)
    start = clock()
    for _ in range(count):
        call()
    _synchronize(device)
    return clock() - start


def median_seconds(
    calls: Mapping[Key, Call], device: torch.device, repeats: int, clock: Clock = time.perf_counter
) -> dict[Key, float]:
    """The calls take turns, so that heat and other programs slow them all alike. Each must have run once before."""
    counts = dict.fromkeys(calls, 1)
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(repeats):
        for key, call in calls.items():
            while (seconds := _elapsed(call, counts[key], device, clock)) < SAMPLE_SECONDS:
                counts[key] *= 2
            samples[key].append(seconds / counts[key])
    return {key: statistics.median(values) for key, values in samples.items()}


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """The most that torch's allocator held for the call, its result included. None if the device does not tell."""
    if device.type == "cpu":
        # The CPU allocator keeps no statistics, but reports each allocation to a profiler.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each start and stop, and a missing GPU as an error.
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
