"""Finds the long runs of zero bytes in a file, from a few thousand short reads."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby

from .held import HeldFile

_WINDOW = 128  # No trained weight has this many zero bytes in a row by chance.
_USUAL_PROBES = 2048
_WIDEST_STRIDE = 8 << 20  # Downloaders fetch a large file in pieces of about this size, or larger.
_MOST_HOLES = 256
_READ_WHOLE = 8 << 20  # Up to this size, one read is quicker than the probes.


def probe_stride(model_bytes: int) -> int:
    return min(max(model_bytes // _USUAL_PROBES, _WINDOW), _WIDEST_STRIDE)


def _zero_test(file: HeldFile) -> Callable[[int], bool]:
    """Whether the window at a position is all zeros."""
    if file.stamp.size <= _READ_WHOLE:
        content = file.read(0, file.stamp.size)
        return lambda position: content.count(0, position, position + _WINDOW) == _WINDOW
    return lambda position: file.read(position, _WINDOW).count(0) == _WINDOW


def _outermost(is_zero: Callable[[int], bool], zero: int, data: int) -> int:
    """The window of zeros that is nearest to `data`, by bisection."""
    while abs(zero - data) > 1:
        middle = (zero + data) // 2
        if is_zero(middle):
            zero = middle
        else:
            data = middle
    return zero


def zero_runs(file: HeldFile, data_start: int, stride: int) -> list[range]:
    """Each run's ends are exact. Between them, only the probes are known to be zero."""
    last = file.stamp.size - _WINDOW
    if last < data_start:
        return []
    holes = [hole for hole in file.holes(_MOST_HOLES) if data_start <= hole <= last]
    probes = sorted({*range(data_start, last, stride), *holes, last})
    is_zero, runs = _zero_test(file), []
    for all_zero, group in groupby(range(len(probes)), key=lambda index: is_zero(probes[index])):
        indexes = list(group)
        if not all_zero:
            continue
        start, end = probes[indexes[0]], probes[indexes[-1]]
        if start > data_start:
            start = _outermost(is_zero, start, probes[indexes[0] - 1])
        if end < last:
            end = _outermost(is_zero, end, probes[indexes[-1] + 1])
        runs.append(range(start, end + _WINDOW))
    return runs
