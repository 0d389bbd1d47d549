"""From the table and the verdicts to a plan: the route for each size class of one kind of layer on one device."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib import import_module
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F

from .. import devices
from ..decode import decode
from ..devices import Card
from ..kernels.operands import Backend, Kernel, dense
from ..packed import PackedWeight
from ..scheme import Scheme
from . import trials
from .table import FLOATS, ROUTES, Obstacle, Route, triton_remedy
from .trials import Linear
from .verdicts import SIZE_CLASSES, Store, Verdict

CLEARLY_FASTER = 1.1
EXACT_TITLE = "dequantize, then matmul"
BACKEND_TITLES = {"triton": "Triton", "torch": "PyTorch's FP8 dequantizer"}

_FULL_PRECISION = Obstacle("the file asks for full precision in this layer", "Set matmul to fast to overrule it.")

logger = logging.getLogger("quantloader")

Dequantize = Callable[[PackedWeight, torch.dtype], torch.Tensor]


class Step(NamedTuple):
    """What one size class runs."""

    route: str
    title: str
    linear: Linear
    key: str = ""  # Of the verdict that a failure overturns. The exact route has none.
    speedup: float = 0.0  # 0 until it has been timed.


@dataclass
class Plan:
    steps: list[Step]
    obstacles: list[Obstacle] = field(default_factory=list)  # What keeps a faster kernel out of use.
    has_kernel: bool = False  # A quantized GEMM works, so a size class on the exact route lost nothing by it.
    checked: bool = False  # It rests on verdicts, not only on hope.
    used: list[bool] = field(default_factory=lambda: [False] * SIZE_CLASSES)


@cache
def load_backend(name: str) -> Backend:
    return cast(Backend, import_module(f"..kernels.{name}_backend", __package__))


def exact_linear(dequantize: Dequantize) -> Linear:
    return lambda x, weight, bias: F.linear(x, dequantize(weight, x.dtype), bias)


def dequantizer(backend: str) -> Dequantize:
    """Without a name, the plain decoder. Nothing is imported before the first call."""
    if not backend:
        return decode

    def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        with devices.activate(weight.qdata.device):
            return load_backend(backend).dequantize(weight, dtype)

    return dequantize


class Bound:
    """A route with its backend. It imports nothing before its first call, so a report never loads Triton."""

    def __init__(self, route: Route, backend: str) -> None:
        self.route, self.backend = route, backend

    @cached_property
    def _loaded(self) -> tuple[Kernel, Backend]:
        return self.route.load(), load_backend(self.backend)

    def __call__(self, x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
        kernel, backend = self._loaded
        with devices.activate(x.device):
            return kernel(dense(x), weight, bias, backend)


def error_text(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Triton's compiler puts the source first and the message last.
    line = lines[-1 if type(error).__module__.startswith("triton") else 0] if lines else ""
    return f"{type(error).__name__}: {line[:200]}".rstrip(": ")


def _key(name: str, scheme: Scheme, dtype: torch.dtype, *more: str) -> str:
    sizes = ("{}x{}".format(*pair) for pair in (scheme.shape, scheme.block))
    return " ".join([name, scheme.layout, scheme.codes, *sizes, str(dtype).removeprefix("torch."), *more])


class Chooser:
    """Plans for one device. Given a weight, it runs the checks that are due; given none, it assumes that they pass."""

    def __init__(self, device: torch.device, card: Card, store: Store, exact: Linear) -> None:
        self.device, self.card, self.store = device, card, store
        self._exact = Step("exact", EXACT_TITLE, exact, speedup=1.0)
        self._failures: dict[str, Verdict] = {}  # Seen by this process, which does not try them again.
        self._logged: set[str] = set()

    def _log_once(self, topic: str, level: int, message: str) -> None:
        if topic not in self._logged:
            self._logged.add(topic)
            logger.log(level, "quantloader: %s", message)

    def switch_off(self, key: str, error: Exception) -> None:
        """For a kernel that passed its check and raised later. The next process gives it another chance."""
        self._failures[key] = Verdict("raised", error_text(error))

    def _verdict(self, key: str, trial: Callable[[], Verdict] | None) -> Verdict | None:
        name = key.split()[0]

        def known() -> Verdict | None:
            verdict = self._failures.get(key) or self.store.get(name) or self.store.get(key)
            # An error costs little to see again, and its cause may be gone: a missing compiler, or Ctrl-C in one.
            is_due = trial and verdict and verdict.state == "raised" and key not in self._failures
            return None if is_due else verdict

        if trial is None or known():
            return known()
        with self.store.exclusive(), devices.activate(self.device):
            if verdict := known():
                return verdict
            self._log_once("", logging.INFO, f"checking and timing the kernels on {self.card.name}. This is done once.")
            devices.synchronize(self.device)  # An earlier kernel's error is not this one's.
            with self.store.marked(name):
                verdict = self._run(trial)
            self.store.put(name if verdict.state == "crashed" else key, verdict)
        if verdict.state == "raised":
            self._failures[key] = verdict
        return verdict

    def _run(self, trial: Callable[[], Verdict]) -> Verdict:
        try:
            return trial()
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            try:
                devices.synchronize(self.device)
            except RuntimeError:  # CUDA does not recover from a bad memory access: the process is as good as dead.
                return Verdict("crashed", error_text(error))
            return Verdict("raised", error_text(error))

    def _obstacle(self, name: str, title: str, verdict: Verdict, warn: bool) -> Obstacle:
        what = {"wrong": "failed its check", "raised": "raised an error", "crashed": "crashed"}[verdict.state]
        if verdict.state != "raised":
            remedy = f"To check it again, run `quantloader doctor --reset` or delete {self.store.path}, and restart."
        elif name == "triton":
            remedy = triton_remedy(self.card)
        else:
            remedy = "It is tried again after a restart. A newer GPU driver or PyTorch may cure it."
        obstacle = Obstacle(f"{title} {what} and is switched off: {verdict.detail}", remedy)
        if warn:
            self._log_once(name, logging.WARNING, f"on {self.card.name}, {obstacle.reason}. {obstacle.remedy}")
        return obstacle

    def backend(self, scheme: Scheme, dtype: torch.dtype, check: bool) -> tuple[str, str, list[Obstacle]]:
        """The best backend whose dequantizer works, its verdict's key, and what rules out better ones.

        Triton's check here also guards all other use of it, so a broken install fails once, not once a route.
        """
        obstacles: list[Obstacle] = []
        names = ["triton", "torch"] if self.card.triton and self.card.suits_triton else ["torch"]

        def trial(name: str) -> Verdict:
            fault = trials.dequantizer_fault(load_backend(name), scheme, self.device, dtype)
            return Verdict("wrong" if fault else "passed", fault)

        for name in names if dtype in FLOATS else ():
            key = _key(name, scheme, dtype)
            verdict = self._verdict(key, partial(trial, name) if check else None)
            if verdict is None or verdict.state == "passed":
                return name, key, obstacles
            obstacles.append(self._obstacle(name, BACKEND_TITLES[name], verdict, check))
        return "", "", obstacles

    def _trial(self, linear: Bound, best: str, weight: PackedWeight, dtype: torch.dtype) -> Verdict:
        if fault := trials.linear_fault(linear, weight.scheme, self.device, dtype, linear.route.requantizes):
            return Verdict("wrong", fault)
        return Verdict("passed", "", trials.speedups(linear, exact_linear(dequantizer(best)), weight, dtype))

    def _candidate(
        self, route: Route, best: str, scheme: Scheme, dtype: torch.dtype, weight: PackedWeight | None, plan: Plan
    ) -> list[Step]:
        """The route in each size class, with the best passes that it works with, or nothing. Notes what failed."""
        steps: list[Step] = []
        failure = None
        rival = ["against-fp16-sums"] if devices.sums_in_half(dtype) else []
        for backend in ["triton"] if route.triton else ["triton", "torch"] if best == "triton" else ["torch"]:
            key, linear = _key(route.id, scheme, dtype, scheme.activations, backend, *rival), Bound(route, backend)
            verdict = self._verdict(key, None if weight is None else partial(self._trial, linear, best, weight, dtype))
            plan.checked |= self.store.get(key) is not None
            if verdict is None or verdict.state == "passed":
                speedups = (verdict and verdict.speedups) or (0.0,) * SIZE_CLASSES
                steps = [Step(route.id, route.title, linear, key, speedup) for speedup in speedups]
                break
            failure = verdict
        if failure:
            title = f"the {route.title} with Triton's quantizer" if steps else f"the {route.title}"
            plan.obstacles.append(self._obstacle(route.id, title, failure, warn=weight is not None))
        return steps

    def plan(self, scheme: Scheme, dtype: torch.dtype, weight: PackedWeight | None = None) -> Plan:
        best, _, obstacles = self.backend(scheme, dtype, check=weight is not None)
        plan = Plan([self._exact] * SIZE_CLASSES, obstacles)
        routes = [route for route in ROUTES if scheme.matmul != "exact" and route.fits(scheme, self.card)]
        if routes and scheme.full_precision and scheme.matmul != "fast":
            obstacles.insert(0, _FULL_PRECISION)
            return plan
        if routes and dtype not in FLOATS:
            obstacles[:] = [Obstacle(f"no quantized kernel takes {dtype} inputs", "Run the model in bf16 or fp16.")]
            return plan
        if routes and self.card.family and not self.card.triton:  # Elsewhere it would only speed up the dequantizer.
            obstacles.insert(0, Obstacle("Triton is not installed", triton_remedy(self.card)))

        for route in routes:
            if dtype not in route.dtypes or (route.triton and best != "triton"):
                continue
            if unmet := [obstacle for need in route.needs if (obstacle := need(scheme, self.card))]:
                # Rows are in order of promise, so only one above every route in use is a loss.
                if all(step is self._exact for step in plan.steps):
                    is_fault = all(obstacle.is_fault for obstacle in unmet)  # Not in a route that nobody asked for.
                    obstacles += [obstacle._replace(is_fault=is_fault) for obstacle in unmet]
                continue
            steps = self._candidate(route, best, scheme, dtype, weight, plan)
            for size, step in enumerate(steps):
                is_first_guess = not step.speedup and not plan.has_kernel
                if is_first_guess or step.speedup >= plan.steps[size].speedup * CLEARLY_FASTER > 0:
                    plan.steps[size] = step
            plan.has_kernel |= bool(steps)
        return plan
