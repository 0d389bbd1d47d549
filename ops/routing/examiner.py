"""Gets a card's verdicts: from its store, or by running the checks and timings that are due."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from .. import devices
from ..adapters.branch_call import BranchCall
from ..devices import Card
from ..kernels.backend import load_backend
from ..packed import PackedWeight
from . import timing, trials
from .bound import Bound
from .plans import Case, Linear
from .samples import DISTINCT_TOKENS, INPUT_SCALE, repeated_input, sample_branch
from .verdicts import Store, Verdict
from .wording import error_text

logger = logging.getLogger("quantloader")

_TIMED_LORA_SHARE = 0.01  # Of a typical weight.


def verdict_key(name: str, case: Case, *more: str) -> str:
    scheme = case.scheme
    sizes = ("{}x{}".format(*pair) for pair in (scheme.shape, scheme.block))
    return " ".join([name, scheme.layout, scheme.codes, *sizes, str(case.dtype).removeprefix("torch."), *more])


def _name(key: str) -> str:
    """Of the route or backend. A crash counts against all its keys."""
    return key.split()[0]


class Examiner:
    """For one model of card. Two of them share their verdicts, and so give the same picture."""

    def __init__(self, card: Card) -> None:
        self.card, self.store = card, Store(card)
        self._unstored: dict[str, Verdict] = {}  # Hold for this process alone, which does not try them again.
        self._logged: set[str] = set()

    def log_once(self, topic: str, level: int, message: str) -> None:
        if topic not in self._logged:
            self._logged.add(topic)
            logger.log(level, "quantloader: %s", message)

    def switch_off(self, key: str, error: Exception) -> None:
        """For a key or a route that passed its check and raised later. The next process tries it again."""
        self._unstored[key] = Verdict("raised", error_text(error))

    def known(self, key: str) -> Verdict | None:
        return self._in_this_process(key) or self.store.get(_name(key)) or self.store.get(key)

    def _in_this_process(self, key: str) -> Verdict | None:
        return self._unstored.get(_name(key)) or self._unstored.get(key)

    def _is_due(self, key: str) -> bool:
        # An error costs little to see again, and its cause may be gone: a missing compiler, or Ctrl-C in one.
        verdict = self.known(key)
        return verdict is None or (verdict.state == "raised" and not self._in_this_process(key))

    @contextmanager
    def _examining(self, device: torch.device) -> Iterator[None]:
        with self.store.exclusive(), devices.activate(device):
            self.log_once("", logging.INFO, f"checking and timing the kernels on {self.card.name}. This is done once.")
            devices.synchronize(device)  # An earlier kernel's error is not ours.
            yield

    def _passes(self, key: str, device: torch.device, find_fault: Callable[[], str]) -> bool:
        """Records a failure. Running out of memory is none, and is raised."""
        try:
            # Afresh for each check, since kitchen ends the pause whenever it has used it itself.
            with self.store.marked(_name(key)), devices.lasting_allocations():
                fault = find_fault()
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            try:
                devices.synchronize(device)
            except RuntimeError:  # CUDA does not recover from a bad memory access: the process is as good as dead.
                self.store.put(_name(key), Verdict("crashed", error_text(error)))
            else:
                self._unstored[key] = Verdict("raised", error_text(error))
                self.store.put(key, self._unstored[key])
            return False
        if fault:
            self.store.put(key, Verdict("wrong", fault))
        return not fault

    def examine_dequantizer(self, key: str, case: Case) -> None:
        def find_fault() -> str:
            return trials.dequantizer_fault(load_backend(_name(key)), case.scheme, case.device, case.dtype)

        if self._is_due(key):
            with self._examining(case.device):
                if self._is_due(key) and self._passes(key, case.device, find_fault):
                    self.store.put(key, Verdict("passed"))

    def examine_routes(self, candidates: Mapping[str, Bound], exact: Linear, case: Case, weight: PackedWeight) -> None:
        """Afterwards each has a verdict. One that passed has no speeds if the card was too full to time it."""
        if not any(map(self._is_due, candidates)):
            return
        with self._examining(case.device):
            right = {}
            for key, bound in candidates.items():
                find_fault = partial(trials.linear_fault, bound, case, bound.route.requantizes)
                if self._is_due(key) and self._passes(key, case.device, find_fault):
                    right[key] = bound
            try:
                speedups = self._speedups(right, exact, case, weight)
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise
                speedups = {}
        for key in filter(self._is_due, right):
            if key in speedups:
                self.store.put(key, Verdict("passed", "", speedups[key]))
            else:
                self._unstored[key] = Verdict("passed")

    def _speedups(
        self, right: Mapping[str, Bound], exact: Linear, case: Case, weight: PackedWeight
    ) -> dict[str, tuple[float, ...]]:
        token_counts = timing.timed_tokens(case.scheme.shape, devices.free_bytes(case.device))
        if not right or token_counts is None:
            return {}
        if weight.input_scale is not None:  # The file's is for other inputs than ours.
            weight = replace(weight, input_scale=torch.full_like(weight.input_scale, INPUT_SCALE))
        branch = _timed_branch(exact, weight, case) if case.has_lora else None
        still_right = {}
        for key, bound in right.items():
            find_fault = partial(trials.full_size_fault, bound, exact, weight, case.dtype, token_counts, branch)
            if self._passes(key, case.device, find_fault):
                still_right[key] = bound
        with devices.lasting_allocations():
            return timing.contest(still_right, exact, weight, case.dtype, token_counts, branch)


def _timed_branch(exact: Linear, weight: PackedWeight, case: Case) -> BranchCall:
    x = repeated_input(DISTINCT_TOKENS, weight, case.dtype)
    size = float(exact(x, weight, None).float().norm() / x.float().norm()) / case.scheme.shape[0] ** 0.5
    return sample_branch(
        case.scheme.shape, _TIMED_LORA_SHARE * size if math.isfinite(size) else 0, case.device, case.dtype
    )
