"""`quantloader doctor --full`: each kernel in a process of its own, and the demotion of those that let the GPU down."""

from __future__ import annotations

import json
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch

from ...ops import devices, transfers
from ...ops.kernels.backend import PLAIN, TRITON
from ...ops.select import settings, table
from ...ops.select.case import Case, Length
from ...ops.select.plan import CPU, EXACT, usable_backends
from ...ops.select.reasons import error_text
from ..bench.contest import VIDEO_TOKENS, WAN_BLOCKS
from ..flags import DTYPES, SHORT_NAMES, default_dtype
from .worker import ANSWERS, CRASHED, CUT, FAILURES, FORMATS, HUNG, JOB, NO_ROOM, PASSED, SKIPPED, TRANSFERS, Row

PACK = Path(__file__).resolve().parents[2]
_WIDTH, _HIDDEN = WAN_BLOCKS["wan-14b"]
SHAPES = ((_WIDTH, _WIDTH), (_HIDDEN, _WIDTH), (_WIDTH, _HIDDEN))
GPU_TOKENS, OTHER_TOKENS = (1024, 4096, VIDEO_TOKENS), (256,)
GPU_PATIENCE, OTHER_PATIENCE = 75, 150  # Seconds for one row, after which it counts as hung.
CLEARLY_SLOWER = 1.15
_WORKING_SHARE = 0.9  # Of the time. The rest is for our own start, and for ending the last worker.

Demotions = set[tuple[str, Length]]

_INNERMOST_FRAME = re.compile(r'most recent call first\):\s+File "(?:.*[\\/])?(.*)", line (\d+) in (.*)')


@dataclass
class Findings:
    device: torch.device
    activations: str
    minutes: float
    rows: list[Row] = field(default_factory=list)
    is_triton_broken: bool = False
    was_cancelled: bool = False
    store_error: str = ""
    seconds: float = 0.0

    @property
    def exit_status(self) -> int:
        return 130 if self.was_cancelled else int(any(row.state in FAILURES for row in self.rows))


def _fitting(case: Case) -> list[table.Kernel]:
    gpu = devices.identify(case.device)
    return [kernel for kernel in table.TABLE if gpu.is_gpu and kernel.fits(case, gpu)]


def _why_skipped(row: Row, device: torch.device) -> str:
    if row.kernel in settings.switched_off():  # Perhaps because it takes the whole machine down.
        return "you have switched it off"
    if row.kernel not in table.KERNELS:
        return ""
    kernel, case = table.KERNELS[row.kernel], row.case(device, row.tokens[-1])
    if row.backend not in kernel.backends:
        return f"it needs a working backend: {' or '.join(kernel.backends)}"
    return "; ".join(reason.text for need in kernel.needs if (reason := need(case, devices.identify(device))))


def plan_rows(
    kernel_id: str, device: torch.device, backends: Sequence[str], dtypes: Sequence[str], activations: str
) -> list[Row]:
    """A row for each format. The first is then varied in one way at a time, since all combinations would take hours."""
    kernel, lengths = table.KERNELS.get(kernel_id), GPU_TOKENS if devices.identify(device).is_gpu else OTHER_TOKENS

    def fitted(row: Row) -> Row:
        fits = [each for each in lengths if kernel_id in (other.id for other in _fitting(row.case(device, each)))]
        return replace(row, tokens=lengths if kernel is None else fits)

    rows = [fitted(Row(kernel_id, backends[0], format, SHAPES[0], dtypes[0], activations)) for format in FORMATS]
    for first in [row for row in rows if row.tokens][:1]:
        rows += [fitted(replace(first, dtype=dtype)) for dtype in dtypes[1:]]
        rows += [fitted(replace(first, shape=shape)) for shape in SHAPES[1:]]
        rows += [replace(first, backend=name) for name in backends[1:] if kernel is None or name in kernel.backends]
    rows = [row for row in rows if row.tokens]
    for row in rows:
        if reason := _why_skipped(row, device):
            row.state, row.detail = SKIPPED, reason
    return rows if any(row.state == CUT for row in rows) else rows[:1]


def worker_command() -> list[str]:
    """By the pack's folder: it may have any name, and Windows' embedded Python ignores PYTHONPATH."""
    flags = {"-I": sys.flags.isolated, "-E": sys.flags.ignore_environment, "-s": sys.flags.no_user_site}
    return [sys.executable, *(flag for flag, is_set in flags.items() if is_set), str(PACK)]


def _describe_loss(status: int, log: str, patience: float) -> tuple[str, str]:
    """The state and the detail of the row that a worker did not survive."""
    where = f", after: {log.strip().splitlines()[-1]}" if log.strip() else ""
    if frames := _INNERMOST_FRAME.findall(log):  # The main thread comes last.
        file, line, function = frames[-1]
        where = f", in {function.strip()} ({file}, line {line})"
    if "Timeout (" in log:  # The worker's watchdog.
        return HUNG, f"no answer within {patience:g} s{where}"
    ending = signal.strsignal(-status) if status < 0 else f"exit code {status:#x}"
    return CRASHED, f"the process ended: {ending}{where}"


def run_worker(rows: Sequence[Row], device: torch.device, turn: float, timeout: float) -> None:
    """Fills in the rows. The worker begins none after `turn` seconds, and is ended after `timeout`."""
    rows = [row for row in rows if row.state == CUT]
    if not rows or timeout <= 0:
        return
    print(f"Examining {rows[0].kernel}", file=sys.stderr, flush=True)
    patience, status = GPU_PATIENCE if devices.identify(device).is_gpu else OTHER_PATIENCE, 0
    job = {"device": str(device), "patience": patience, "turn_ends": time.time() + turn, "rows": [*map(asdict, rows)]}
    with tempfile.TemporaryDirectory(prefix="quantloader-doctor-", ignore_cleanup_errors=True) as name:
        folder, command = Path(name), [*worker_command(), "doctor", "--worker", name]
        (folder / JOB).write_text(json.dumps(job), "utf-8")
        (folder / ANSWERS).touch()
        try:
            # A file, not a pipe: that would stay open for as long as any compiler that the worker started.
            with open(folder / "log", "wb") as log, suppress(subprocess.TimeoutExpired):
                status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=timeout)
        finally:
            for row, line in zip(rows, (folder / ANSWERS).read_text("utf-8").split("\n")[:-1], strict=False):
                vars(row).update(json.loads(line))
        left = [row for row in rows if row.state == CUT]
        if status and left:
            words = (folder / "log").read_text("utf-8", errors="replace")
            left[0].state, left[0].detail = _describe_loss(status, words, patience)
    if any(row.state in (CRASHED, HUNG) for row in rows):  # Windows stops altogether if a GPU keeps hanging.
        for row in (row for row in left if row.state == CUT):
            row.state, row.detail = SKIPPED, "a row before it crashed or hung"


def _is_broken(kernel_id: str, rows: Sequence[Row]) -> bool:
    """Whether it failed where `exact` did not, and the check on first use has no other backend to turn to."""
    exact, own = ([row for row in rows if row.kernel == each] for each in (EXACT, kernel_id))
    working = {row.backend for row in exact if row.state == PASSED}
    excused = {(row.backend, row.format) for row in exact if row.state in FAILURES}
    failures = [row for row in own if row.state in FAILURES and row.backend in working]
    failures = [row for row in failures if (row.backend, row.format) not in excused]
    if any(row.state in (CRASHED, HUNG) for row in failures):
        return True
    has_spare = any(row.backend != own[0].backend and row.state == PASSED for row in own)
    return not has_spare and any(row.backend == own[0].backend for row in failures)


def _replacement(row: Row, tokens: int, device: torch.device, demoted: Demotions) -> str:
    """The kernel that this layer would take next: under the default options, if those allow the row's own."""
    gpu, off = devices.identify(device), settings.switched_off()
    for matmul in ("auto", "fast"):
        case = row.case(device, tokens, matmul)
        ids = [kernel.id for kernel in _fitting(case) if not any(need(case, gpu) for need in kernel.needs)]
        if row.kernel in ids:
            later = ids[ids.index(row.kernel) + 1 :]
            return next((each for each in later if each not in off and (each, case.length) not in demoted), EXACT)
    return EXACT


def _shares_of_stock(row: Row) -> dict[int, float]:
    """By token count. Stock ran in the same process, so a GPU that has grown hot slowed both alike."""
    timings = (each for each in row.figures.get("timings", ()) if each["stock_seconds"])
    return {each["tokens"]: (each["seconds"] + each["lora_seconds"]) / each["stock_seconds"] for each in timings}


def _slowdowns(kernel_id: str, length: Length, findings: Findings, demoted: Demotions) -> Iterator[float]:
    """The kernel's time over its replacement's, wherever both were timed on the same layer and input."""
    timed = {(row.kernel, row.backend, row.format, *row.shape, row.dtype): row for row in findings.rows}
    for (timed_id, *layer), row in timed.items():
        for tokens, share in _shares_of_stock(row).items():
            if timed_id == kernel_id and Length.of(tokens) is length:
                other = timed.get((_replacement(row, tokens, findings.device, demoted), *layer))
                if other and tokens in _shares_of_stock(other):
                    yield share / _shares_of_stock(other)[tokens]


def find_demotions(findings: Findings) -> Demotions:
    """A demotion holds for every format, so a kernel is demoted for its speed only if it wins on no layer."""
    demoted = {(each, length) for each in table.KERNELS if _is_broken(each, findings.rows) for length in Length}
    for kernel in reversed(table.TABLE):  # Its replacement is judged first.
        for length in Length:
            ratios = list(_slowdowns(kernel.id, length, findings, demoted))
            if ratios and min(ratios) > 1 and statistics.geometric_mean(ratios) > CLEARLY_SLOWER:
                demoted.add((kernel.id, length))
    return demoted


def _store_demotions(findings: Findings, has_defaults: bool) -> None:
    """Only a whole examination lifts an earlier demotion."""
    gpu = devices.identify(findings.device)
    earlier, demoted = settings.demotions(gpu), find_demotions(findings)
    cleared = {row.kernel for row in findings.rows if row.state == PASSED}
    cleared -= {row.kernel for row in findings.rows if row.state in FAILURES}
    if not has_defaults or findings.was_cancelled or any(row.state in (CUT, NO_ROOM) for row in findings.rows):
        cleared = set()
    demoted |= {(kernel_id, length) for kernel_id, length in earlier if kernel_id not in cleared}
    if demoted != earlier:
        lengths = {kernel_id: [each for each in Length if (kernel_id, each) in demoted] for kernel_id, _ in demoted}
        try:
            settings.store_demotions(gpu, lengths)
        except OSError as error:
            findings.store_error = error_text(error)


def _take_turns(findings: Findings, deadline: float, later: int = 0) -> None:
    """Each kernel with rows left gets an equal share of the time, and so do `later` more."""
    waiting = list(dict.fromkeys(row.kernel for row in findings.rows if row.state == CUT))
    for index, kernel_id in enumerate(waiting):
        left, rows = deadline - time.monotonic(), [row for row in findings.rows if row.kernel == kernel_id]
        run_worker(rows, findings.device, left / (len(waiting) - index + later), left)


def examine(device: torch.device, dtype: torch.dtype | None, activations: str, minutes: float) -> Findings:
    print(f"This takes {minutes:g} min at most. Close ComfyUI and other programs for true timings.", file=sys.stderr)
    began, findings = time.monotonic(), Findings(device, activations, minutes)
    dtypes = [SHORT_NAMES[dtype or default_dtype(device)]]
    if dtype is None and dtypes == ["bf16"]:
        dtypes.append("fp16")  # ComfyUI runs Wan in it.
    backends = usable_backends(device, DTYPES[dtypes[0]], {})[:-1] or [PLAIN]
    ids = [CPU] if devices.identify(device).kind == "cpu" else [*dict.fromkeys(kernel.id for kernel in table.TABLE)]
    ids = [each for each in ids if plan_rows(each, device, backends, dtypes, activations)]

    deadline = began + 60 * minutes * _WORKING_SHARE
    try:
        findings.rows = plan_rows(EXACT, device, backends, dtypes, activations)
        _take_turns(findings, deadline, later=len(ids))
        states = {row.state for row in findings.rows if row.backend == TRITON}
        if PASSED not in states and states.intersection(FAILURES):  # Then layers get the next backend.
            findings.is_triton_broken, findings.rows = True, findings.rows[:1]
            backends, ids = backends[1:] or [PLAIN], [EXACT, *ids]
        if transfers.can_overlap(device):
            findings.rows.append(Row(TRANSFERS))
        findings.rows += [row for each in ids for row in plan_rows(each, device, backends, dtypes, activations)]
        for _ in range(2):  # The slow kernels then share what the quick ones have left.
            _take_turns(findings, deadline)
    except KeyboardInterrupt:  # What has been found is still worth printing.
        findings.was_cancelled = True
    _store_demotions(findings, has_defaults=dtype is None and activations == "auto")
    findings.seconds = time.monotonic() - began
    return findings
