"""`quantloader doctor --full`: the tiles, the transfers and then every route, within one budget."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass, field

import torch

from ...ops import devices, transfers
from ...ops.devices import DeviceInfo
from ...ops.kernels.tiles import Tile
from ...ops.select import settings
from ...ops.select.wording import error_text
from ..flags import SHORT_NAMES, default_dtype
from . import sweep
from .planning import backends_of, route_rows, sizes_for
from .privacy import without_private_text
from .processes import Workers
from .tasks import FAILURES, Row, TransferTask

_WORKING_SHARE = 0.95  # Of the budget. The rest is for our own start, and for ending the last worker.
_SWEEP_SHARE = 0.4  # At most: knowing that the routes are right matters more than tuning them.


@dataclass
class Findings:
    device: torch.device
    card: DeviceInfo
    activations: str
    minutes: float
    tuned_tiles: dict[str, Tile]  # The routes ran with these.
    contests: dict[str, sweep.Contest] = field(default_factory=dict)
    selector: list[Row] = field(default_factory=list)
    transfers: Row | None = None
    tiles_changed: bool = False
    store_error: str = ""
    was_cancelled: bool = False
    seconds: float = 0.0

    @property
    def rows(self) -> list[Row]:
        tile_rows = [row for contest in self.contests.values() for row in contest.rows.values()]
        return [*self.selector, *tile_rows, *filter(None, [self.transfers])]

    @property
    def failures(self) -> list[Row]:
        """A tile that is neither the default nor a winner harms nobody by failing."""
        in_use = [*self.selector, *(contest.default for contest in self.contests.values()), self.transfers]
        return [row for row in in_use if row is not None and row.outcome.state in FAILURES]

    @property
    def exit_status(self) -> int:
        return 130 if self.was_cancelled else int(bool(self.failures))


def _dtypes(device: torch.device, chosen: torch.dtype | None) -> list[str]:
    """A GPU also gets fp16, in which ComfyUI runs Wan."""
    dtypes = [chosen or default_dtype(device)]
    if chosen is None and dtypes == [torch.bfloat16]:
        dtypes.append(torch.float16)
    return [SHORT_NAMES[dtype] for dtype in dtypes]


def _tune(findings: Findings, workers: Workers, dtype: str, deadline: float) -> None:
    sweep.sweep(findings.contests, workers, dtype, deadline)
    winners = sweep.winners(findings.contests, findings.tuned_tiles)
    if winners != findings.tuned_tiles:
        try:
            sweep.store_winners(findings.card, winners)
        except OSError as error:
            findings.store_error = without_private_text(error_text(error))
        else:
            findings.tuned_tiles, findings.tiles_changed = winners, True


def examine(device: torch.device, dtype: torch.dtype | None, activations: str, minutes: float) -> Findings:
    began, budget = time.monotonic(), minutes * 60 * _WORKING_SHARE
    card, dtypes = devices.identify(device), _dtypes(device, dtype)
    sizes, backends = sizes_for(card), backends_of(card)
    findings = Findings(device, card, activations, minutes, settings.tuned_tiles(card))
    if transfers.can_overlap(device):
        findings.transfers = Row(TransferTask(sizes.transfer_megabytes))
    print(f"This takes {minutes:g} min at most. Close ComfyUI and other programs for true timings.", file=sys.stderr)

    groups = route_rows(device, backends, dtypes, activations)
    try:
        if "triton" in backends:
            _tune(findings, Workers(device, sizes.patience), dtypes[0], began + budget * _SWEEP_SHARE)
            if sweep.is_triton_broken(findings.contests):  # Then layers get the next backend.
                groups = route_rows(device, [*backends[1:], backends[0]], dtypes, activations)
        others = [[findings.transfers]] if findings.transfers else []
        Workers(device, sizes.patience, findings.tuned_tiles).run([*others, *groups], began + budget)
    except KeyboardInterrupt:  # What has been found is still worth printing.
        findings.was_cancelled = True
    findings.selector = [row for group in groups for row in group]
    findings.seconds = time.monotonic() - began
    return findings
