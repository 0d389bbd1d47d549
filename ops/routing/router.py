"""Sends each call to its kernel. The router owns every choice that this process has made."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import product

import torch

from .. import devices
from ..adapters.branch_call import BranchCall
from ..decode import decode
from ..devices import Card
from ..kernels import cpu, tiles
from ..kernels.backend import Dequantize
from ..packed import PackedWeight
from ..scheme import Scheme
from ..sharing import Held
from . import settings, timing, wording
from .bound import Exact, Plain, dequantizer
from .choosing import Chooser
from .examiner import Examiner
from .plans import CPU, EXACT, Case, Linear, Plan, Step
from .table import FLOATS
from .verdicts import SIZE_CLASSES
from .wording import Choice

_LONGEST = SIZE_CLASSES - 1


def _plain_dequantizer(card: Card) -> Dequantize:
    return cpu.dequantize if card.kind == "cpu" else dequantizer("torch") if card.is_gpu else decode


def _plain_plan(scheme: Scheme, card: Card) -> Plan:
    """For a device that has none of our GPU kernels, and so needs no check."""
    linear: Linear = Exact(_plain_dequantizer(card))
    route = CPU if card.kind == "cpu" and scheme.matmul != "exact" else EXACT
    if card.kind == "cpu":
        linear = Plain(cpu.linear if route == CPU else cpu.exact_linear)
    return Plan([Step(route, wording.PLAIN_TITLES[route], linear)] * SIZE_CLASSES)


def _case(weight: PackedWeight, dtype: torch.dtype, has_lora: bool, is_precise: bool) -> Case:
    scheme, is_calibrated = weight.scheme, weight.input_scale is not None and weight.scale.numel() == 1
    is_precise = is_precise and scheme.code_type.bits < 8
    return Case(scheme, weight.qdata.device, dtype, devices.sums_in_half(dtype), has_lora, is_precise, is_calibrated)


def _is_capturing(device: torch.device) -> bool:
    with devices.activate(device):
        return devices.is_capturing(device)


class Router:
    def __init__(self) -> None:
        self.calls: defaultdict[Scheme, Counter[str]] = defaultdict(Counter)
        self.lora_calls: Counter[str] = Counter()  # By the way that the branch arrived.
        # Calls read these without the lock. Only the making of an entry takes it.
        self._plans: dict[Case, Plan] = {}
        self._dequantizers: dict[Case, tuple[Dequantize, str]] = {}
        self._examiners: dict[Card, Examiner] = {}
        self._lock = threading.RLock()
        self._is_precise = ContextVar("is_precise", default=False)

    def call_totals(self) -> Counter[str]:
        """How often each route has run in this process."""
        return sum(list(self.calls.values()), Counter())

    def forget(self) -> None:
        """Drops every choice that this process has made, as a restart would. The store on disk stays."""
        with self._lock:
            for table in (self._plans, self._dequantizers, self._examiners):
                table.clear()

    @contextmanager
    def precise_inputs(self, is_precise: bool = True) -> Iterator[None]:
        """Within this, and in this thread, no route rounds its input to 4 bits. Compiled code obeys it as it is."""
        token = self._is_precise.set(is_precise)
        try:
            yield
        finally:
            self._is_precise.reset(token)

    def _chooser(self, case: Case, checks: bool) -> Chooser:
        card = devices.identify(case.device)
        if card not in self._examiners:
            tiles.use_tiles(card, settings.tuned_tiles(card))
            self._examiners.setdefault(card, Examiner(card))
        return Chooser(case, self._examiners[card], checks, settings.switched_off())

    def _expected_plan(self, case: Case) -> Plan:
        card = devices.identify(case.device)
        if not card.is_gpu:
            return _plain_plan(case.scheme, card)
        return self._chooser(case, checks=False).plan(Exact(self.dequantize), None)

    def _plan(self, case: Case, weight: PackedWeight) -> Plan:
        """Made once. Whatever it could not find out then, it does not look into later, which would be in mid-run."""
        if plan := self._plans.get(case):
            return plan
        with self._lock:
            if case not in self._plans:
                self._plans[case] = self._new_plan(case, weight)
            return self._plans[case]

    def _new_plan(self, case: Case, weight: PackedWeight) -> Plan:
        card = devices.identify(case.device)
        if not card.is_gpu:
            return _plain_plan(case.scheme, card)
        if not _is_capturing(case.device):
            return self._chooser(case, checks=True).plan(Exact(self.dequantize), weight)
        plan = _plain_plan(case.scheme, card)
        plan.obstacles.append(wording.CAPTURING)
        return plan

    def _dequantizer(self, case: Case) -> tuple[Dequantize, str]:
        """The function, and the key of the verdict that a failure overturns."""
        if known := self._dequantizers.get(case):
            return known
        card = devices.identify(case.device)
        if not card.is_gpu:
            return self._dequantizers.setdefault(case, (_plain_dequantizer(card), ""))
        if _is_capturing(case.device):
            return _plain_dequantizer(card), ""
        with self._lock:
            backends = self._chooser(case, checks=True).backends()
            verdict_key = backends.working.get(backends.best, "")
            return self._dequantizers.setdefault(case, (dequantizer(backends.best), verdict_key))

    def _switch_off(self, case: Case, verdict_key: str, error: Exception) -> None:
        with self._lock:
            self._examiners[devices.identify(case.device)].switch_off(verdict_key, error)
            self._plans.pop(case, None)
            self._dequantizers.pop(case, None)

    # Beneath a frame that torch.compile has given up on, it would trace the checks and kernels and compile them
    # piecemeal. This is the guard that `torch.library.custom_op` uses; the public one imports Dynamo at once.
    @torch._disable_dynamo
    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        """A new contiguous tensor of the weight's logical shape. Every dequantizer gives the same values."""
        case = Case(weight.scheme, weight.qdata.device, dtype, devices.sums_in_half(dtype))
        function, verdict_key = self._dequantizer(case)
        try:
            return function(weight, dtype)
        except Exception as error:
            if not verdict_key or devices.is_out_of_memory(error):
                raise
            values = decode(weight, dtype)  # If this raises too, the call is at fault and not the kernel.
            self._switch_off(case, verdict_key, error)
        self._dequantizer(case)
        return values

    @torch._disable_dynamo
    def linear(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        *,
        sample_tokens: int | None = None,
        smoothing: torch.Tensor | None = None,
        branch: BranchCall | None = None,
        held: Held | None = None,
    ) -> torch.Tensor:
        """A new contiguous [M, N] of `x`'s dtype.

        `x` is [M, K] with M > 0 and any strides, and `bias` is [N], of its dtype. `sample_tokens` picks the route,
        and is M unless `x` is a batch.
        """
        scheme, size = weight.scheme, timing.size_class(sample_tokens or len(x))
        inside = branch if size == _LONGEST and scheme.matmul != "exact" else None
        case = _case(weight, x.dtype, inside is not None, self._is_precise.get())
        smoothed = x if smoothing is None else x * smoothing.to(x.device, x.dtype)
        y = None
        while y is None:
            y = self._attempt(case, size, smoothed, weight, bias, inside, held)
        if branch is not None:
            if not branch.way:
                branch.add_to(y, x)
            self.lora_calls[branch.way] += 1
        return y

    def _attempt(
        self,
        case: Case,
        size: int,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        branch: BranchCall | None,
        held: Held | None,
    ) -> torch.Tensor | None:
        """None if the kernel raised before it had served any call, and is now switched off."""
        plan = self._plan(case, weight)
        step = plan.steps[size]
        try:
            y = step.linear(x, weight, bias, branch, held)
        except Exception as error:
            if not step.key or devices.is_out_of_memory(error):
                raise
            Exact(decode)(x[:1], weight, bias)  # If this raises too, the call is at fault and not the kernel.
            has_served = any(used and other.key == step.key for used, other in zip(plan.used, plan.steps, strict=True))
            self._switch_off(case, step.route if has_served else step.key, error)
            if has_served:
                self._plans.clear()  # So that the next run does not stop at another layer on this route.
                raise RuntimeError(wording.failed_midway(step.title, error)) from error
            if branch is not None:
                branch.way = ""
            return None
        if branch is not None and not branch.way and step.key and wording.LORA_BESIDE not in plan.obstacles:
            plan.obstacles.append(wording.LORA_BESIDE)
        plan.used[size] = True
        self.calls[case.scheme][step.route] += 1
        return y

    def prepare(self, weight: PackedWeight, dtype: torch.dtype, has_lora: bool = False) -> Plan:
        """Runs the checks that a first call with this weight would."""
        return self._plan(_case(weight, dtype, has_lora, is_precise=False), weight)

    def describe(self, scheme: Scheme, device: torch.device, has_lora: bool = False) -> Choice:
        """The route that a layer gets on a device, as far as is known now. Runs no kernel."""
        device = devices.indexed(device)

        def case(dtype: torch.dtype, *flags: bool) -> Case:
            return Case(scheme, device, dtype, devices.sums_in_half(dtype), *flags)

        plans = {}
        flags = product((has_lora, not has_lora), (False, True), (False, True))
        for (with_lora, is_precise, is_calibrated), dtype in product(flags, (*FLOATS, torch.float64)):
            if plan := self._plans.get(case(dtype, with_lora, is_precise, is_calibrated)):
                plans[dtype, wording.occasion(with_lora, is_precise, is_calibrated)] = plan
        if not plans:
            # Neither the model's dtype nor its scales are known yet. Earlier runs have left verdicts for them.
            cases = [case(dtype, False, False, is_calibrated) for dtype in FLOATS for is_calibrated in (False, True)]
            expected = {each: self._expected_plan(each) for each in cases}
            likely = next((each for each, plan in expected.items() if plan.checked), cases[0])
            plans = {(likely.dtype, ""): expected[likely]}
        return wording.choice(scheme, devices.identify(device), plans)
