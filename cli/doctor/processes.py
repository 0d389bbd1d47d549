"""Runs rows in worker processes, one at a time and against deadlines, so that a crash or a hang costs one row."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from .privacy import without_private_text
from .tasks import CRASHED, CUT, HUNG, SKIPPED, Outcome, Row
from .worker import ANSWERS, DONE, JOB, READY

PACK = Path(__file__).resolve().parents[2]
START_PATIENCE = 120.0  # Seconds to import torch, which a virus scanner can make slow.

_MOST_LOSSES = 2  # Windows resets a card that hangs, and stops altogether if that keeps happening.
_GRACE = 5.0  # For a worker's own watchdog to act first, and for a killed worker to go.
_POLL = 0.05
_INNERMOST_FRAME = re.compile(r'most recent call first\):\s+File "(?:.*[\\/])?(.*)", line (\d+) in (.*)')


def worker_command() -> list[str]:
    """By the pack's folder: it may have any name, and Windows' embedded Python ignores PYTHONPATH."""
    flags = {"-I": sys.flags.isolated, "-E": sys.flags.ignore_environment, "-s": sys.flags.no_user_site}
    return [sys.executable, *(flag for flag, is_set in flags.items() if is_set), str(PACK)]


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(OSError):
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)  # With any compiler that it has started.
    with suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver cannot be ended.
        process.wait(_GRACE)


def _answers(folder: Path) -> list[Any]:
    with suppress(OSError):
        *whole_lines, _ = (folder / ANSWERS).read_bytes().split(b"\n")
        return [json.loads(line) for line in whole_lines]
    return []


def _ending(code: int) -> str:
    if code < 0:
        return signal.strsignal(-code) or f"signal {-code}"
    return f"exit code {code:#x}" if code > 255 else f"exit code {code}"  # Windows has 0xc0000005 and the like.


def _last_words(log: str) -> str:
    if frames := _INNERMOST_FRAME.findall(log):  # The main thread comes last.
        file, line, function = frames[-1]
        return f", in {function.strip()} ({file}, line {line})"
    lines = log.strip().splitlines()
    return f", after: {lines[-1]}" if lines else ""


def _record(row: Row, outcome: Outcome) -> None:
    outcome.detail = without_private_text(outcome.detail)
    row.outcome = outcome
    print(f"{row.task}: {outcome.state}", file=sys.stderr, flush=True)


@dataclass
class Workers:
    device: torch.device
    patience: float
    tiles: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def run(self, groups: Sequence[Sequence[Row]], deadline: float) -> None:
        """No process serves two groups. They take turns of equal length, so a slow one cannot starve the others."""
        waiting = deque(group for group in groups if _unanswered(group))
        while waiting and (left := deadline - time.monotonic()) > 0:
            turn, group = left / len(waiting), waiting.popleft()
            self._take_turn(_unanswered(group), turn, deadline)
            if sum(row.outcome.state in (CRASHED, HUNG) for row in group) >= _MOST_LOSSES:
                for row in _unanswered(group):
                    row.outcome = Outcome(SKIPPED, "two rows before it crashed or hung")
            elif _unanswered(group):
                waiting.append(group)

    def _take_turn(self, rows: Sequence[Row], seconds: float, deadline: float) -> None:
        job = {
            "device": str(self.device),
            "patience": self.patience,
            "turn_ends": time.time() + seconds,  # It finishes the task that it has begun.
            "tiles": self.tiles,
            "tasks": [(type(row.task).__name__, asdict(row.task)) for row in rows],
        }
        with tempfile.TemporaryDirectory(prefix="quantloader-doctor-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / JOB).write_text(json.dumps(job), encoding="utf-8")
            # A file, not a pipe: that would stay open for as long as any compiler that the worker started.
            with open(folder / "log", "wb") as log:
                command = [*worker_command(), "doctor", "--worker", name]
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
                try:
                    loss = self._follow(process, folder, rows, deadline)
                finally:
                    _stop(process)
            if loss is not None and (left := _unanswered(rows)):
                words = (folder / "log").read_text(encoding="utf-8", errors="replace")
                if "Timeout (" in words:  # The worker's own watchdog.
                    loss = self._hang()
                _record(left[0], Outcome(loss.state, loss.detail + _last_words(words)))

    def _hang(self) -> Outcome:
        return Outcome(HUNG, f"no answer within {self.patience:g} s")

    def _follow(
        self, process: subprocess.Popen[bytes], folder: Path, rows: Sequence[Row], deadline: float
    ) -> Outcome | None:
        """Records answers as they come. Returns what became of the row in hand, if the worker was lost on it."""
        unanswered, seen = iter(rows), 0
        limit = time.monotonic() + START_PATIENCE
        while True:
            code = process.poll()  # Before reading, so that no last answer is missed.
            for answer in _answers(folder)[seen:]:
                seen, limit = seen + 1, time.monotonic() + self.patience + _GRACE
                if answer == DONE:
                    return None
                if answer != READY:
                    _record(next(unanswered), Outcome(**answer))
            if code is not None:
                return Outcome(CRASHED, f"the process {'ended' if seen else 'did not start'}: {_ending(code)}")
            if time.monotonic() > limit:
                return self._hang() if seen else Outcome(HUNG, f"the process did not start in {START_PATIENCE:g} s")
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL)


def _unanswered(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.outcome.state == CUT]
