"""Turns the order that `strict_streams` recorded into the time that a GPU would take, given its rates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    block_seconds: float  # On the GPU.
    pinned: float  # Recorded bytes a second, as are the next two.
    pageable: float
    pinning: float
    queueing_seconds: float = 0.0  # What the host takes to queue a block's kernels.


def seconds(log, rates):
    """Streams run in order, and no work starts before the host has queued it."""
    host = 0.0
    ready = {"compute": 0.0, "copy": 0.0}
    ends = {"compute": [0.0], "copy": [0.0]}  # By position.
    for kind, stream, detail in log:
        if kind == "pin":
            host += detail / rates.pinning
        elif kind == "synchronize":
            host = max(host, ready[stream])
        elif kind == "wait":
            other, position = detail
            ready[stream] = max(ready[stream], ends[other][position])
        else:
            ready[stream] = max(ready[stream], host) + _duration(kind, detail, rates)
            ends[stream].append(ready[stream])
            if kind in ("pageable copy", "blocking copy"):
                host = ready[stream]
            elif kind == "block":
                host += rates.queueing_seconds
    return max(host, *ready.values())


def _duration(kind, size, rates):
    if kind == "block":
        return rates.block_seconds
    if kind == "kernel":
        return 0.0  # It is part of a block's time.
    return size / (rates.pinned if kind == "pinned copy" else rates.pageable)


def copied_bytes(log, kind=""):
    return sum(detail for each, _, detail in log if each.endswith("copy") and each.startswith(kind))
