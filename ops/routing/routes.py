"""Sends each call to its kernel, and says in words which one that is and why."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch

from .. import devices
from ..decode import decode
from ..devices import Card
from ..kernels import cpu
from ..packed import PackedWeight
from ..scheme import Scheme
from .choosing import EXACT_TITLE, Chooser, Dequantize, Plan, Step, dequantizer, exact_linear
from .table import FLOATS, Obstacle
from .trials import SIZE_LIMITS
from .verdicts import SIZE_CLASSES, Store

_MEDIUM, _LONG = SIZE_LIMITS
SIZE_NAMES = (f"under {_MEDIUM} tokens", f"{_MEDIUM} to {_LONG - 1} tokens", f"{_LONG} tokens or more")

_CAPTURING = Obstacle(
    "a CUDA graph was being recorded before the kernels had been checked", "Run one step before recording the graph."
)
_NO_MEMORY = Obstacle("there was too little free memory to check the kernels", "Free some GPU memory and run again.")

_Key = tuple[Scheme, torch.device, torch.dtype, bool]


@dataclass(frozen=True)
class Choice:
    route: str  # A stable id, as counted in `calls`.
    title: str  # The kernel, in an artist's words.
    reason: str
    fallback: bool = False  # The options allow a faster kernel on this device, but it is not in use.
    remedy: str = ""


calls: defaultdict[Scheme, Counter[str]] = defaultdict(Counter)

# Calls read these without the lock. Only the making of an entry takes it.
_plans: dict[_Key, Plan] = {}
_stopgaps: dict[_Key, Plan] = {}  # What ran while no check was possible. Kept only to be reported.
_postponed: Counter[_Key] = Counter()  # Calls since a check ran out of memory.
_dequantizers: dict[_Key, tuple[Dequantize, str]] = {}
_choosers: dict[torch.device, Chooser] = {}
_stores: dict[Card, Store] = {}
_lock = threading.RLock()


def call_totals() -> Counter[str]:
    """How often each route has run in this process."""
    return sum(list(calls.values()), Counter())


def forget() -> None:
    """Drops every choice that this process has made, as a restart would. The store on disk stays."""
    with _lock:
        for table in (_plans, _stopgaps, _postponed, _dequantizers, _choosers, _stores):
            table.clear()


def _key(scheme: Scheme, device: torch.device, dtype: torch.dtype) -> _Key:
    return scheme, device, dtype, devices.sums_in_half(dtype)


def _chooser(device: torch.device) -> Chooser:
    if device not in _choosers:
        card = devices.identify(device)
        if card not in _stores:  # Two cards of one model share their verdicts, and so give the same picture.
            _stores.setdefault(card, Store(card))
        _choosers.setdefault(device, Chooser(device, card, _stores[card], exact_linear(dequantize)))
    return _choosers[device]


def _plain_dequantizer(card: Card) -> Dequantize:
    return cpu.dequantize if card.kind == "cpu" else dequantizer("torch") if card.is_gpu else decode


def _plain_plan(scheme: Scheme, card: Card, *obstacles: Obstacle) -> Plan:
    """A plan that needs no check."""
    if card.kind == "cpu" and scheme.matmul != "exact":
        return Plan([Step("cpu", "chunked decode and matmul", cpu.linear)] * SIZE_CLASSES)
    exact = cpu.exact_linear if card.kind == "cpu" else exact_linear(_plain_dequantizer(card))
    return Plan([Step("exact", EXACT_TITLE, exact)] * SIZE_CLASSES, list(obstacles))


def _is_capturing(device: torch.device) -> bool:
    with devices.activate(device):
        return devices.is_capturing(device)


def _new_plan(key: _Key, weight: PackedWeight) -> Plan:
    scheme, device, dtype, _ = key
    card = devices.identify(device)
    if not card.is_gpu:
        return _plans.setdefault(key, _plain_plan(scheme, card))
    if _is_capturing(device):
        return _stopgaps.setdefault(key, _plain_plan(scheme, card, _CAPTURING))
    with _lock:
        if key in _plans:
            return _plans[key]
        if _postponed[key].bit_count() <= 1:  # After running out of memory, ever more rarely: each try costs time.
            try:
                _plans[key] = _chooser(device).plan(scheme, dtype, weight)
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise
            else:
                _stopgaps.pop(key, None)
                del _postponed[key]
                return _plans[key]
        _postponed[key] += 1
        return _stopgaps.setdefault(key, _plain_plan(scheme, card, _NO_MEMORY))  # The call may need less than a timing.


def _new_dequantizer(key: _Key) -> tuple[Dequantize, str]:
    scheme, device, dtype, _ = key
    card = devices.identify(device)
    if not card.is_gpu:
        return _dequantizers.setdefault(key, (_plain_dequantizer(card), ""))
    if _is_capturing(device):
        return _plain_dequantizer(card), ""
    with _lock:
        backend, verdict_key, _ = _chooser(device).backend(scheme, dtype, check=True)
        return _dequantizers.setdefault(key, (dequantizer(backend), verdict_key))


def _switch_off(key: _Key, verdict_key: str, error: Exception) -> None:
    with _lock:
        _chooser(key[1]).switch_off(verdict_key, error)
        _plans.pop(key, None)
        _dequantizers.pop(key, None)


# Beneath a frame that torch.compile has given up on, it would trace the checks and kernels and compile them piecemeal.
# This is the guard that `torch.library.custom_op` uses; the public one imports Dynamo at once.
@torch._disable_dynamo
def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """A new contiguous tensor of the weight's logical shape."""
    key = _key(weight.scheme, weight.qdata.device, dtype)
    function, verdict_key = _dequantizers.get(key) or _new_dequantizer(key)
    try:
        return function(weight, dtype)
    except Exception as error:
        if not verdict_key or devices.is_out_of_memory(error):
            raise
        values = decode(weight, dtype)  # If this raises too, the call is at fault and not the kernel.
        _switch_off(key, verdict_key, error)
    _new_dequantizer(key)
    return values


@torch._disable_dynamo
def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
    """A new contiguous [M, N] of `x`'s dtype. `x` is [M, K] with M > 0 and any strides; `bias` is [N], of its dtype."""
    key = _key(weight.scheme, x.device, x.dtype)
    plan = _plans.get(key) or _new_plan(key, weight)
    tokens = x.shape[0]
    size = (tokens >= _MEDIUM) + (tokens >= _LONG)
    step = plan.steps[size]
    try:
        y = step.linear(x, weight, bias)
    except Exception as error:
        if not step.key or devices.is_out_of_memory(error):
            raise
        exact_linear(decode)(x[:1], weight, bias)  # If this raises too, the call is at fault and not the kernel.
        _switch_off(key, step.key, error)
    else:
        plan.used[size] = True
        calls[weight.scheme][step.route] += 1
        return y
    return linear(x, weight, bias)  # Outside the handler, whose traceback holds the failed kernel's tensors.


def _why(scheme: Scheme, card: Card, plan: Plan, step: Step) -> str:
    if step.route == "cpu":
        return "it runs on a CPU"
    if step.route != "exact":
        # No figure here: reports group the layers by this text, and each shape has a speed of its own.
        return "it passed its check and was the fastest" if step.speedup else "to be checked and timed on first use"
    if scheme.matmul == "exact":
        return "matmul is set to exact"
    if plan.has_kernel:
        return "no quantized kernel was clearly faster for a layer of this size"
    if card.kind == "absent":
        return "this machine has no such GPU, so its kernels are unknown"
    return "" if plan.obstacles and card.family else f"{card.name} has no {scheme.format} kernel"


def _choice(scheme: Scheme, card: Card, plans: dict[torch.dtype, Plan]) -> Choice:
    """Headed by the longest inputs, which take the time. What other inputs got follows."""
    has_run = any(any(plan.used) for plan in plans.values())
    cases = [
        (size, dtype, plan)
        for size in reversed(range(SIZE_CLASSES))
        for dtype, plan in plans.items()
        if plan.used[size] or not has_run
    ]
    size, _, plan = cases[0]
    step = plan.steps[size]
    reasons = [_why(scheme, card, plan, step)]
    for size, dtype, plan in cases[1:]:
        if plan.steps[size].route != step.route:
            inputs = f"{str(dtype).removeprefix('torch.')} inputs" if len(plans) > 1 else "inputs"
            reasons.append(f"{inputs} of {SIZE_NAMES[size]} take {plan.steps[size].title}")
    obstacles = [obstacle for _, _, plan in cases for obstacle in plan.obstacles]
    reasons += [obstacle.reason for obstacle in obstacles]
    remedy = " ".join(dict.fromkeys(obstacle.remedy for obstacle in obstacles))
    fallback = any(obstacle.is_fault for obstacle in obstacles)
    return Choice(step.route, step.title, "; ".join(dict.fromkeys(filter(None, reasons))), fallback, remedy)


def prepare(weight: PackedWeight, dtype: torch.dtype) -> Plan:
    """Runs the checks that a first call with this weight would."""
    key = _key(weight.scheme, weight.qdata.device, dtype)
    return _plans.get(key) or _new_plan(key, weight)


def _expected_plan(scheme: Scheme, device: torch.device, dtype: torch.dtype) -> Plan:
    card = devices.identify(device)
    return _chooser(device).plan(scheme, dtype) if card.is_gpu else _plain_plan(scheme, card)


def describe(scheme: Scheme, device: torch.device) -> Choice:
    """The route that a layer gets on a device, as far as is known now. Runs no kernel."""
    device = devices.indexed(device)
    known = {dtype: _key(scheme, device, dtype) for dtype in (*FLOATS, torch.float64)}
    plans = {dtype: plan for dtype, key in known.items() if (plan := _plans.get(key) or _stopgaps.get(key))}
    if not plans:
        # The model's dtype is not known yet. Earlier runs have left verdicts for the one that it will use.
        expected = {dtype: _expected_plan(scheme, device, dtype) for dtype in FLOATS}
        dtype = next((dtype for dtype, plan in expected.items() if plan.checked), FLOATS[0])
        plans = {dtype: expected[dtype]}
    return _choice(scheme, devices.identify(device), plans)
