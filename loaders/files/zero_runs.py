"""Finds the long runs of zero bytes in a file, from a few thousand short reads."""

from __future__ import annotations

from itertools import groupby

from .held import HeldFile

_WINDOW = 128  # No trained weight has this many zero bytes in a row by chance.
_USUAL_PROBES = 2048
_WIDEST_STRIDE = 8 << 20  # Downloaders fetch a large file in pieces of about this size, or larger.
_MOST_HOLES = 256


def probe_stride(model_bytes: int) -> int:
    return min(max(model_bytes // _USUAL_PROBES, _WINDOW), _WIDEST_STRIDE)


def _is_zero(file: HeldFile, position: int) -> bool:
    return file.read(position, _WINDOW).count(0) == _WINDOW


def _outermost(file: HeldFile, zero: int, data: int) -> int:
    """The window of zeros that is nearest to `data`, by bisection."""
    while abs(zero - data) > 1:
        middle = (zero + data) // 2
        if _is_zero(file, middle):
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
    runs = []
    for is_zero, group in groupby(range(len(probes)), key=lambda index: _is_zero(file, probes[index])):
        indexes = list(group)
        if not is_zero:
            continue
        start, end = probes[indexes[0]], probes[indexes[-1]]
        if start > data_start:
            start = _outermost(file, start, probes[indexes[0] - 1])
        if end < last:
            end = _outermost(file, end, probes[indexes[-1] + 1])
        runs.append(range(start, end + _WINDOW))
    return runs
