"""Tries `transfers` on a real GPU: whether weights arrive whole, how fast, and how much of that hides behind work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...ops.packed import PackedWeight
from ...ops.scheme import Scheme
from ...ops.select.reasons import error_text
from ...ops.tensor.kitchen import map_parts, parts_of
from ...ops.tensor.layout import wrap
from ...ops.transfers import CopyStream, Transfer
from ..bench.measure import median_seconds

MEGABYTES = 256
_COLUMNS = 4096
_ROUNDS = 4
_MOST_PRODUCTS = 200


@dataclass(frozen=True)
class TransferCheck:
    correct: bool
    pinning_error: str  # If it is not empty, the last two figures are for pageable memory too.
    pageable_gbps: float
    pinned_gbps: float
    hidden_share: float  # Of a copy's time, while the GPU multiplies for about as long. 1 is all of it.


def _random_weight(rows: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(0, 120, (rows, _COLUMNS), dtype=torch.uint8, generator=generator)
    scheme = Scheme("fp8", "e4m3", (rows, _COLUMNS))
    return wrap(PackedWeight(scheme, codes, torch.rand(scheme.grid, generator=generator)), torch.float16)


def _fingerprint(weight: torch.Tensor) -> torch.Tensor:
    words = [part.reshape(-1).view(torch.int32) for part in parts_of(weight)]
    return torch.stack([each.sum(dtype=torch.int64) for each in words])


def _seconds(work: Callable[[], object], stream: CopyStream) -> float:
    """Each call is waited for, or the next would overlap it."""

    def finish() -> None:
        work()
        stream.computing.synchronize()

    finish()
    return median_seconds({"": finish}, stream.device, _ROUNDS)[""]


def check(device: torch.device, megabytes: int = MEGABYTES) -> TransferCheck:
    """Takes a few seconds, three times `megabytes` of VRAM and four times that of RAM."""
    stream = CopyStream(device)
    pageable = [_random_weight(megabytes * 2**20 // _COLUMNS, seed) for seed in range(2)]
    try:
        sources, error = [map_parts(weight, lambda part: part.pin_memory()) for weight in pageable], ""
    except RuntimeError as failure:
        sources, error = pageable, error_text(failure)

    def copied(weight: torch.Tensor, meanwhile: Callable[[], object] = lambda: None) -> torch.Tensor:
        transfer = Transfer([weight], stream)
        meanwhile()
        transfer.send(0, weight)
        return transfer.take()[0]

    pageable_time = _seconds(lambda: copied(pageable[0]), stream)
    copy_time = _seconds(lambda: copied(sources[0]), stream)
    matrix = torch.ones((min(_COLUMNS, 64 * megabytes),) * 2, dtype=torch.float16, device=device)
    products = min(_MOST_PRODUCTS, 1 + int(copy_time / _seconds(lambda: matrix @ matrix, stream)))

    def multiply() -> None:
        for _ in range(products):
            torch.mm(matrix, matrix)

    work_time = _seconds(multiply, stream)
    saved = copy_time + work_time - _seconds(lambda: copied(sources[0], multiply), stream)

    # Two weights take turns in the same memory, with no pause, so a missing wait would mix them up.
    arrived = [_fingerprint(copied(sources[turn % 2], multiply)) for turn in range(2 * _ROUNDS)]
    expected = [_fingerprint(weight) for weight in pageable]
    correct = all(torch.equal(found.cpu(), expected[turn % 2]) for turn, found in enumerate(arrived))
    gigabytes = megabytes * 2**20 / 1e9
    hidden = min(1.0, max(0.0, saved / min(copy_time, work_time)))
    return TransferCheck(correct, error, gigabytes / pageable_time, gigabytes / copy_time, hidden)
