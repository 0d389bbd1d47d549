"""Which routes and backends ever win a first-use timing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from . import ours
from .cases import DTYPES
from .files import FILES
from .rates import Gpu, Machine
from .tables import markdown

_SHAPES = ((13824, 5120), (1536, 1536))  # The widest of Wan 14B, and the narrowest of Wan 1.3B.
_SIZES = ("short", "medium", "long")
_DEFAULTS = "defaults"
_OPTIONS = {
    _DEFAULTS: ("auto", "auto"),
    "fast": ("fast", "auto"),
    "per-token": ("auto", "per-token"),
    "per-tensor": ("auto", "per-tensor"),
    "static": ("auto", "static"),
}


class Win(NamedTuple):
    route: str
    backend: str
    lead: float
    machine: Machine
    format: str
    size: str
    options: str


def _machines(gpu: Gpu) -> list[Machine]:
    systems = (False, True) if gpu.is_geforce else (False,)
    return [Machine(gpu, *each) for each in product((True, False), systems, (True, False))]


def _layers() -> Iterator[tuple]:
    """Everything under the defaults. The other options get one shape and one dtype, and no LoRA."""
    for shape, dtype, with_lora in product(_SHAPES, DTYPES.values(), (False, True)):
        yield _DEFAULTS, shape, dtype, with_lora
    for options in list(_OPTIONS)[1:]:
        yield options, _SHAPES[0], DTYPES["bf16"], False


def wins(gpus: Sequence[Gpu], files: Sequence[str]) -> Iterator[Win]:
    machines = [machine for gpu in gpus for machine in _machines(gpu)]
    for machine, file in product(machines, (FILES[name] for name in files)):
        if file.full_precision:
            continue
        with ours.running_on(machine):
            for options, shape, dtype, with_lora in _layers():
                weight = file.weight(shape)
                weight = replace(weight, scheme=weight.scheme.with_policy(*_OPTIONS[options]))
                steps = list(zip(ours.winners(weight, dtype, with_lora), _SIZES, strict=True))
                for winner, size in steps[-1:] if with_lora else steps:
                    yield Win(*winner, machine, file.format, size, options)


def _listed(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))


def _row(route: str, found: list[Win]) -> list[str]:
    """A route that wins under the default options is shown with those wins alone."""
    shown = [win for win in found if win.options == _DEFAULTS] or found
    cards = _listed(win.machine.gpu.name.removeprefix("RTX ") for win in shown)
    sizes = _listed(size for size in _SIZES if any(win.size == size for win in shown))
    best = max([win for win in shown if win.size == _SIZES[-1]] or shown, key=lambda win: win.lead)
    lead = f"{best.lead:.2f}x: {best.format}, {best.size} inputs, {best.machine}"
    return [route, _listed(win.options for win in shown), cards, sizes, _listed(win.backend for win in shown), lead]


def report(gpus: Sequence[Gpu], files: Sequence[str]) -> str:
    by_route = defaultdict(list)
    for win in wins(gpus, files):
        by_route[win.route].append(win)
    rows = [_row(route, by_route[route]) for route in ours.ROUTE_IDS if route in by_route]
    header = ["Route", "Options", "Cards", "Inputs", "Backends", "Largest lead over the next route, long inputs first"]
    backends = {win.backend for found in by_route.values() for win in found}
    losers = [name for name in (*ours.ROUTE_IDS, *ours.BACKENDS) if name not in {*by_route, *backends}]
    return f"{markdown(header, rows)}\n\nRoutes and backends that never win: {_listed(losers) or 'none'}."
