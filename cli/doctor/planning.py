"""Which rows a card gets, and at what sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...ops import devices
from ...ops.devices import DeviceInfo
from ...ops.formats import VARIANTS
from ...ops.quantize import scheme_for
from ...ops.scheme import Scheme
from ...ops.select import settings, table
from ...ops.select.plans import CPU, EXACT, Case
from ...ops.select.table import Route
from ..bench.workloads import VIDEO_TOKENS, WAN_BLOCKS
from ..flags import DTYPES
from .tasks import SKIPPED, Outcome, RouteTask, Row

_WIDTH, _HIDDEN = WAN_BLOCKS["wan-14b"]


@dataclass(frozen=True)
class Sizes:
    tokens: tuple[int, ...]
    patience: float  # Seconds for one row, after which it counts as hung.
    shapes: tuple[tuple[int, int], ...] = ((_WIDTH, _WIDTH), (_HIDDEN, _WIDTH), (_WIDTH, _HIDDEN))
    transfer_megabytes: int = 256


GPU_SIZES = Sizes((4096, VIDEO_TOKENS), patience=75)
OTHER_SIZES = Sizes((256,), patience=150)


def sizes_for(card: DeviceInfo) -> Sizes:
    return GPU_SIZES if card.is_gpu else OTHER_SIZES


def backends_of(card: DeviceInfo) -> list[str]:
    """In the order that routing prefers them."""
    present = {"triton": card.triton and card.suits_triton, "kitchen": card.kitchen_cuda, "torch": card.is_gpu}
    return [name for name, is_present in present.items() if is_present]


def layer_scheme(format: str, shape: Sequence[int], activations: str = "auto") -> Scheme:
    """With `matmul=fast`, which admits every route."""
    return scheme_for(format, (shape[0], shape[1])).with_policy("fast", activations)


def why_not(route: Route, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> str:
    """What keeps a route that fits the layer and the card from running, or nothing."""
    card = devices.identify(device)
    if route.id in settings.switched_off():  # Perhaps because it takes the whole machine down.
        return "you have switched it off"
    if route.triton and "triton" not in backends_of(card):
        return "Triton is not installed"
    if dtype not in route.dtypes:
        return "it takes no inputs of this dtype"
    return "; ".join(obstacle.reason for obstacle in route.obstacles(Case(scheme, device, dtype), card))


def _variations(
    usual: RouteTask, formats: Sequence[str], backends: Sequence[str], dtypes: Sequence[str], sizes: Sizes
) -> list[RouteTask]:
    """Each differs from the usual one in one way, since all combinations would take hours. The last are cut first."""
    return [
        *(replace(usual, format=format) for format in formats),
        *(replace(usual, dtype=dtype) for dtype in dtypes[1:]),
        *(replace(usual, shape=shape) for shape in sizes.shapes[1:]),
        *(replace(usual, backend=backend) for backend in backends[1:]),
    ]


def route_rows(
    device: torch.device, backends: Sequence[str], dtypes: Sequence[str], activations: str
) -> list[list[Row]]:
    """A list for each route that fits this card. The first backend and the first dtype get the most rows."""
    card = devices.identify(device)
    sizes = sizes_for(card)

    def tasks(route_id: str, formats: Sequence[str], backends: Sequence[str]) -> list[RouteTask]:
        usual = RouteTask(route_id, backends[0], formats[0], sizes.shapes[0], dtypes[0], activations, sizes.tokens)
        return _variations(usual, formats, backends, dtypes, sizes)

    def row(route: Route, task: RouteTask) -> Row:
        reason = why_not(route, layer_scheme(task.format, task.shape, activations), device, DTYPES[task.dtype])
        return Row(task, Outcome(SKIPPED, reason)) if reason else Row(task)

    plain_routes = (CPU, EXACT) if card.kind == "cpu" else (EXACT,)
    groups = [[Row(task) for task in tasks(route_id, list(VARIANTS), backends or [""])] for route_id in plain_routes]
    for route in table.ROUTES if card.is_gpu else ():
        formats = [name for name in VARIANTS if route.fits(layer_scheme(name, sizes.shapes[0], activations), card)]
        if formats:
            rows = [row(route, task) for task in tasks(route.id, formats, ["triton"] if route.triton else backends)]
            can_run = any(each.outcome.state != SKIPPED for each in rows)
            groups.append(rows if can_run else rows[:1])
    return groups
