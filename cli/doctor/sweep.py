"""Tries each Triton kernel's tiles, and stores the fastest of those that gave right results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from ...ops import devices
from ...ops.devices import DeviceInfo
from ...ops.kernels import tiles
from ...ops.kernels.tiles import Tile
from ...ops.select import settings
from ...ops.select.choosing import CLEARLY_FASTER
from ...ops.select.verdicts import Store
from ..flags import DTYPES
from .planning import sizes_for
from .processes import Workers
from .tasks import FAILURES, PASSED, Row, TileTask
from .tile_check import kernels_in_use


@dataclass
class Contest:
    """One kernel's tiles. The default is the first."""

    rows: dict[Tile, Row] = field(default_factory=dict)

    @property
    def default(self) -> Row:
        return next(iter(self.rows.values()))

    def winner(self, earlier: Tile | None) -> Tile | None:
        """None for the default. An earlier run's winner stays if this one did not get to it."""
        passed = {tile: row.outcome.figures for tile, row in self.rows.items() if row.outcome.state == PASSED}
        if self.default.outcome.state in FAILURES:
            best = min(passed, key=lambda tile: passed[tile]["seconds"], default=None)
        else:
            speedups = {tile: figures["speedup"] or 1.0 for tile, figures in passed.items()}
            faster = [tile for tile, speedup in speedups.items() if speedup >= CLEARLY_FASTER]
            best = max(faster, key=speedups.__getitem__, default=None)
        was_tried = earlier in self.rows and self.rows[earlier].outcome.state in (PASSED, *FAILURES)
        return best or (None if was_tried else earlier)


def sweep(contests: dict[str, Contest], workers: Workers, dtype: str, deadline: float) -> None:
    """Fills `contests` as it goes. The defaults run first, since a rival is timed in turns with its default."""
    card = devices.identify(workers.device)
    shape, tokens = sizes_for(card).shapes[0], sizes_for(card).tokens[-1]
    for kernel in kernels_in_use(shape, workers.device, DTYPES[dtype]):
        default = tiles.default_tile(kernel, card)
        contests[kernel] = Contest({default: Row(TileTask(kernel, default, None, shape, dtype, tokens))})
    workers.run([[contest.default for contest in contests.values()]], deadline)

    rivals = []
    for kernel, contest in contests.items():
        baseline = tiles.default_tile(kernel, card) if contest.default.outcome.state == PASSED else None
        for tile in tiles.CANDIDATES[kernel]:
            contest.rows.setdefault(tile, Row(TileTask(kernel, tile, baseline, shape, dtype, tokens)))
        rivals.append(list(contest.rows.values())[1:])
    # One from each kernel at a time, so that a short budget leaves none out.
    workers.run([[row for row in chain(*zip_longest(*rivals)) if row is not None]], deadline)


def _forget_timings(card: DeviceInfo) -> None:
    """What has failed on this card stays switched off."""
    store = Store(card)
    with store.exclusive(wait=False):
        faults = store.faults()
        store.path.unlink(missing_ok=True)
        for key, verdict in faults.items():
            store.put(key, verdict)


def winners(contests: Mapping[str, Contest], earlier: Mapping[str, Tile]) -> dict[str, Tile]:
    found = {**earlier, **{kernel: contest.winner(earlier.get(kernel)) for kernel, contest in contests.items()}}
    return {kernel: tile for kernel, tile in found.items() if tile is not None}


def store_winners(card: DeviceInfo, found: Mapping[str, Tile]) -> None:
    _forget_timings(card)  # First: timings that were taken with other tiles must not outlive them.
    settings.store_tuned_tiles(card, found)


def is_triton_broken(contests: Mapping[str, Contest]) -> bool:
    states = {contest.default.outcome.state for contest in contests.values()}
    return PASSED not in states and not states.isdisjoint(FAILURES)
