"""From the table and the verdicts to a plan: the route for each size class of one kind of layer on one device."""

from __future__ import annotations

import logging
from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

from ..packed import PackedWeight
from . import wording
from .bound import Bound, Exact, dequantizer
from .examiner import Examiner, verdict_key
from .plans import EXACT, Case, Linear, Obstacle, Plan, Step
from .table import FLOATS, ROUTES, Route
from .verdicts import SIZE_CLASSES, Verdict

WORTH_ROUNDING = 1.1  # How much faster than the exact route a quantized one must be.
CLEARLY_FASTER = 1.03  # And than one above it in the table.


class Backends(NamedTuple):
    working: dict[str, str]  # The keys of their verdicts, by name, the best first.
    obstacles: list[Obstacle]  # What rules out others.

    @property
    def best(self) -> str:
        return next(iter(self.working), "")


class Chooser:
    """Plans one case. Given a weight, it runs the checks that are due; given none, it assumes that they pass."""

    def __init__(self, case: Case, examiner: Examiner, checks: bool, switched_off: Collection[str] = ()) -> None:
        self.case, self.card, self._examiner = case, examiner.card, examiner
        self._checks, self._switched_off = checks, switched_off

    def _failure(self, name: str, title: str, verdict: Verdict) -> Obstacle:
        obstacle = wording.failed(title, verdict, self.card, self._examiner.store.path, is_triton=name == "triton")
        if self._checks:
            message = f"on {self.card.name}, {obstacle.reason}. {obstacle.remedy}"
            self._examiner.log_once(name, logging.WARNING, message)
        return obstacle

    def backends(self) -> Backends:
        """A backend's dequantizer stands for all of it, so a broken install fails once, and not once a route."""
        present = {"triton": self.card.triton and self.card.suits_triton, "kitchen": self.card.kitchen_cuda}
        found = Backends({}, [])
        if self.case.dtype not in FLOATS:
            return found
        for name in (*(name for name, is_present in present.items() if is_present), "torch"):
            key = verdict_key(name, self.case)
            if self._checks:
                self._examiner.examine_dequantizer(key, self.case)
            verdict = self._examiner.known(key)
            if verdict is None or verdict.state == "passed":
                found.working[name] = key
            else:
                found.obstacles.append(self._failure(name, wording.BACKEND_TITLES[name], verdict))
        return found

    def _key(self, route: Route, backend: str) -> str:
        case = self.case
        marks = {"against-fp16-sums": case.sums_in_half, "with-lora": case.has_lora, "calibrated": case.is_calibrated}
        more = (mark for mark, applies in marks.items() if applies)
        return verdict_key(route.id, case, case.scheme.activations, backend, *more)

    def _obstacles_of(self, route: Route) -> list[Obstacle]:
        if route.id in self._switched_off:
            return [wording.switched_off(route.id, route.title)]
        unmet = route.obstacles(self.case, self.card)
        is_fault = all(obstacle.is_fault for obstacle in unmet)  # Not in a route that nobody asked for.
        return [obstacle._replace(is_fault=is_fault) for obstacle in unmet]

    def _candidates(self, routes: list[Route], backends: Backends, weight: PackedWeight | None) -> dict[str, Bound]:
        """Each route with each backend that may win. Plain torch is only for a route that all others failed."""
        exact = Exact(dequantizer(backends.best))

        def examined(routes: list[Route], names: list[str]) -> dict[str, Bound]:
            pairs = [(route, name) for route in routes for name in names if name == "triton" or not route.triton]
            candidates = {self._key(route, name): Bound(route, name) for route, name in pairs}
            if weight is not None:
                self._examiner.examine_routes(candidates, exact, self.case, weight)
            return candidates

        found = examined(routes, [name for name in backends.working if name != "torch"])
        served = {bound.route for key, bound in found.items() if not self._has_failed(key)}
        if "torch" in backends.working:
            found |= examined([route for route in routes if route not in served], ["torch"])
        return found

    def _has_failed(self, key: str) -> bool:
        verdict = self._examiner.known(key)
        return verdict is not None and verdict.state != "passed"

    def _fastest(self, working: list[tuple[str, Bound]], size: int, exact: Step) -> Step:
        if size < SIZE_CLASSES - 1:
            working = sorted(working, key=lambda each: each[1].route.requantizes)
        best = exact
        for key, bound in working:
            verdict = self._examiner.known(key)
            speedup = verdict.speedups[size] if verdict and verdict.speedups else 0.0
            if not speedup:
                wins = best is exact and (size > 0 or not bound.route.requantizes)
            else:
                wins = speedup >= (WORTH_ROUNDING if best is exact else best.speedup * CLEARLY_FASTER)
            if wins:
                best = Step(bound.route.id, bound.route.title, bound, key, speedup, bound.route.caveat)
        return best

    def _why_not_any(self) -> Obstacle | None:
        if self.case.scheme.full_precision and self.case.scheme.matmul != "fast":
            return wording.FULL_PRECISION
        return None if self.case.dtype in FLOATS else wording.unusual_dtype(self.case.dtype)

    def plan(self, exact_linear: Linear, weight: PackedWeight | None) -> Plan:
        case, card, scheme = self.case, self.card, self.case.scheme
        exact, backends = Step(EXACT, wording.PLAIN_TITLES[EXACT], exact_linear, speedup=1.0), self.backends()
        plan = Plan([exact] * SIZE_CLASSES, backends.obstacles)
        routes = [route for route in ROUTES if route.fits(scheme, card)]
        if scheme.matmul == "exact" or not routes:
            return plan
        if obstacle := self._why_not_any():
            plan.obstacles.insert(0, obstacle)
            return plan
        if card.family and not card.triton:  # Elsewhere it would only speed up the dequantizer.
            plan.obstacles.insert(0, wording.no_triton(card))

        routes = [route for route in routes if case.dtype in route.dtypes]
        routes = [route for route in routes if "triton" in backends.working or not route.triton]
        routes.sort(key=lambda route: route.is_long_shot(scheme, card))
        unmet = {route: self._obstacles_of(route) for route in routes}
        # A precise step's rivals are timed with the others, so that it changes no verdict.
        candidates = self._candidates([route for route in routes if not unmet[route]], backends, weight)

        if case.is_precise:
            routes = [route for route in routes if route.input_bits >= 8]
        by_route = {route: {key: each for key, each in candidates.items() if each.route is route} for route in routes}
        working = [(key, each) for own in by_route.values() for key, each in own.items() if not self._has_failed(key)]
        plan.steps = [self._fastest(working, size, exact) for size in range(SIZE_CLASSES)]
        plan.has_kernel = bool(working)
        plan.checked = any(self._examiner.store.get(key) for key in candidates)

        # Rows are in order of promise, so only one above the route of long inputs is a loss.
        for route in takewhile(lambda route: route.id != plan.steps[-1].route, routes):
            plan.obstacles += unmet[route]
        for route, own in by_route.items():
            plan.obstacles += self._failures(route, own)
        verdicts = [self._examiner.known(key) for key, _ in working]
        if any(verdict and not verdict.speedups for verdict in verdicts):
            plan.obstacles.append(wording.UNTIMED)
        return plan

    def _failures(self, route: Route, candidates: dict[str, Bound]) -> list[Obstacle]:
        """One obstacle at most: the route's, or that of the backend which it has to do without."""
        for key, bound in candidates.items():
            verdict = self._examiner.known(key)
            if verdict is not None and verdict.state != "passed":
                title = f"the {route.title}"
                if not all(map(self._has_failed, candidates)):
                    title += f" with {wording.BACKEND_TITLES[bound.backend]}"
                return [self._failure(route.id, title, verdict)]
        return []
