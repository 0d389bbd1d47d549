"""The findings of `quantloader doctor --full`, as Markdown for a bug report and as JSON. Neither names a folder."""

from __future__ import annotations

import platform
from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from ...ops.select import settings, table
from ...ops.select.wording import triton_remedy
from ..bench.report import hardware, markdown_table, milliseconds
from ..bench.workloads import LORA_RANK
from ..stock import stock_reads
from .full import Findings
from .overview import machine_advice, machine_lines
from .planning import sizes_for
from .sweep import Contest, is_triton_broken
from .tasks import CUT, FAILURES, NO_ROOM, PASSED, RouteTask, Row, tile_name

_LEGEND = (
    f"dB: the least accurate result against float64. Times are in ms: ours / ours with a rank-{LORA_RANK} LoRA / "
    "stock ComfyUI's, which merges a LoRA and so takes the same with one. Of stock: our time as a share of stock's "
    "for the longest input, without / with the LoRA; under 1 is faster. *: stock does not read this format, so it "
    "ran per-tensor FP8."
)
_MOST_NAMED = 3


def _system(findings: Findings) -> str:
    parts = [f"{platform.system()} {platform.machine()}", f"Python {platform.python_version()}"]
    if findings.card.runtime:
        parts.append(f"{'ROCm' if findings.card.kind == 'amd' else 'CUDA'} {findings.card.runtime}")
    if findings.card.kind == "cpu":
        parts.append(hardware(findings.device))
    return ", ".join(parts)


def _failed_routes(findings: Findings) -> list[str]:
    """Those that a user can switch off. Routing drops a broken Triton by itself, so that is no reason to."""
    failed, lost_backend = set(), "triton" if is_triton_broken(findings.contests) else None
    for row in findings.failures:
        if isinstance(row.task, RouteTask) and row.task.backend != lost_backend:
            failed.add(row.task.route)
    return [route.id for route in table.ROUTES if route.id in failed]


def _advice(findings: Findings) -> list[str]:
    advice, states = machine_advice(findings.card), Counter(row.outcome.state for row in findings.rows)
    if is_triton_broken(findings.contests):
        advice.append(f"Triton is installed, but none of its kernels worked. {triton_remedy(findings.card)}")
    if failed := _failed_routes(findings):
        advice.append(f"To keep layers off what failed, run `quantloader doctor --disable {' '.join(failed)}`.")
    if findings.failures:
        advice.append("Please send this whole report to quantloader's maintainers.")
    if states[NO_ROOM]:
        advice.append("Some rows ran out of memory. Close ComfyUI and other programs, and run this again.")
    if states[CUT] and not findings.was_cancelled:
        advice.append(f"The rows marked cut did not fit in the time. Add `--minutes {2 * findings.minutes:g}`.")
    if findings.store_error:
        advice.append(
            f"The faster tiles could not be stored ({findings.store_error}). "
            "Set QUANTLOADER_CACHE to a folder that you can write to, for ComfyUI too."
        )
    if findings.tiles_changed:
        advice.append(
            "New tiles are stored. Restart ComfyUI to use them. It will time the kernels again, and if another one "
            "wins, a seed's picture changes slightly."
        )
    return advice


def _times(timing: dict[str, Any], planned_tokens: int) -> str:
    times = (timing[key] for key in ("seconds", "lora_seconds", "stock_seconds"))
    text = " / ".join("-" if seconds is None else milliseconds(seconds) for seconds in times)
    return text if timing["tokens"] == planned_tokens else f"{text} (room for {timing['tokens']:,})"


def _route_line(row: Row) -> list[str]:
    task, outcome = row.task, row.outcome
    assert isinstance(task, RouteTask)
    line = [task.route, task.backend or "-", task.format, "{}x{} {}".format(*task.shape, task.dtype), outcome.state]
    if outcome.state != PASSED:
        return line + [""] * (len(task.tokens) + 2)
    timings, shares = outcome.figures["timings"], "-"
    if stock := timings[-1]["stock_seconds"]:
        shares = f"{timings[-1]['seconds'] / stock:.2f} / {timings[-1]['lora_seconds'] / stock:.2f}"
        shares += "" if stock_reads(task.format) else " *"
    return [*line, f"{outcome.figures['accuracy_db']:.1f}", *map(_times, timings, task.tokens), shares]


def _tile_line(kernel: str, contest: Contest, findings: Findings) -> list[str]:
    cells = []
    for tile, row in contest.rows.items():
        speedup = row.outcome.figures.get("speedup")
        cells.append(f"{tile_name(tile)}: {f'{speedup:.2f}x' if speedup else row.outcome.state}")
    winner = findings.tuned_tiles.get(kernel)
    return [kernel, tile_name(winner) if winner else "default", cells[0], ", ".join(cells[1:])]


def _transfers_line(row: Row | None) -> str:
    if row is None:
        return "Transfers: this device has no copy stream to check."
    if row.outcome.state != PASSED:
        return f"Transfers: {row.outcome.state}."
    figures = row.outcome.figures
    pinned = "memory could not be pinned" if row.outcome.detail else f"{figures['pinned_gbps']:.1f} GB/s pinned"
    return (
        f"Transfers: passed; {figures['pageable_gbps']:.1f} GB/s from ordinary memory, {pinned}; "
        f"{figures['hidden_share']:.0%} of a copy hides behind compute."
    )


def _details(findings: Findings) -> list[str]:
    """Rows with the same words share a line: one missing compiler fails dozens. The failures come first."""
    alike = defaultdict(list)
    for row in sorted(findings.rows, key=lambda row: row.outcome.state not in FAILURES):
        if row.outcome.detail:
            alike[row.outcome.state, row.outcome.detail].append(str(row.task))
    lines = []
    for (state, detail), names in alike.items():
        more = f"; and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        quoted = detail.replace("`", "'")  # As code, so that a page shows it as it is.
        lines.append(f"- {'; '.join(names[:_MOST_NAMED])}{more}: {state}, `{quoted}`")
    return lines


def _summary(findings: Findings) -> str:
    counts = Counter(row.outcome.state for row in findings.rows)
    states = ", ".join(f"{count} {state}" for state, count in counts.most_common())
    ending = "cancelled after" if findings.was_cancelled else "in"
    return f"Result: {states}; {ending} {findings.seconds:.0f} s of {findings.minutes:g} min"


def as_text(findings: Findings) -> str:
    facts = [*machine_lines(findings.card), f"System: {_system(findings)}"]
    facts += [f"Options: activations={findings.activations}", _summary(findings)]
    lengths = [f"{tokens:,} tokens" for tokens in sizes_for(findings.card).tokens]
    header = ["Route", "Backend", "Format", "Layer", "Check", "dB", *lengths, "Of stock"]
    parts = ["\n".join(f"- {fact}" for fact in facts)]
    parts += [markdown_table(header, [_route_line(row) for row in findings.selector]), _LEGEND]
    if findings.contests:
        lines = [_tile_line(kernel, contest, findings) for kernel, contest in findings.contests.items()]
        parts.append(markdown_table(["Triton kernel", "In use", "Default", "Others, and their speed over it"], lines))
    parts.append(_transfers_line(findings.transfers))
    if details := _details(findings):
        parts.append("\n".join(["Details:", *details]))
    if advice := _advice(findings):
        parts.append("\n".join(["What to do:", *(f"- {line}" for line in advice)]))
    return "\n\n".join(parts)


def _row_json(row: Row) -> dict[str, Any]:
    return {**asdict(row.task), "state": row.outcome.state, "detail": row.outcome.detail, **row.outcome.figures}


def as_json(findings: Findings) -> dict[str, Any]:
    return {
        "device": str(findings.device),
        "card": asdict(findings.card),
        "system": _system(findings),
        "minutes": findings.minutes,
        "seconds": round(findings.seconds, 1),
        "cancelled": findings.was_cancelled,
        "routes": [_row_json(row) for row in findings.selector],
        "tiles": [_row_json(row) for contest in findings.contests.values() for row in contest.rows.values()],
        "tuned_tiles": findings.tuned_tiles,
        "transfers": findings.transfers and _row_json(findings.transfers),
        "switched_off": sorted(settings.switched_off()),
        "advice": _advice(findings),
    }
