"""The findings of `doctor --full`, as Markdown for a bug report and as JSON. Neither names a folder or a user."""

from __future__ import annotations

import getpass
import os
import platform
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ...loaders.errors import shortened
from ...ops import devices
from ...ops.select import settings, table
from ...ops.select.reasons import triton_remedy
from ..bench.report import hardware, markdown_table, milliseconds
from ..stock import stock_reads
from .full import Findings
from .overview import machine_advice, machine_json, machine_lines
from .transfer_check import MEGABYTES
from .worker import CUT, FAILURES, NO_ROOM, PASSED, TRANSFERS, Row

_LEGEND = (
    "dB: the accuracy against float64. Times are in ms: ours / ours with a rank-64 LoRA / stock ComfyUI's, which "
    "merges a LoRA and so takes the same with one. Of stock: our time as a share of stock's for the longest input, "
    "without / with the LoRA; under 1 is faster. *: stock does not read this format, so it ran per-tensor FP8."
)
_MOST_NAMED = 3
_LONGEST = 300
_PATH_START = r"""(?:\b[A-Za-z]:[\\/](?!/)|file:/|\\\\(?=[\w?.])|(?<![\w/\\.])(?:~|\.\.?)[\\/]
                  |(?:(?<![\w/\\.])|(?<=-[IL]))/(?=[^\s/]))"""
# Folder names may hold spaces, so a path reaches to the line's last separator, or to a quote that closes it.
_PATH = re.compile(
    rf"""(?<=['"]){_PATH_START}.*?(?=['"](?![\w ]*[\\/])|$)|{_PATH_START}(?:.*[\\/])?[^\s'",:;)]*""", re.VERBOSE
)
_LIBRARY_FILE = re.compile(r"[\w.+-]+\.(?:py|pyd|dll|so[.\d]*|lib|exe|h|c|cpp|cu|cuh|ptx)")


def _names() -> list[str]:
    """The longest first, so that none is left in part."""
    names = [os.path.basename(os.path.expanduser("~")), platform.node()]
    with suppress(Exception):  # A container's user may have no name.
        names.append(getpass.getuser())
    return sorted(filter(None, names), key=len, reverse=True)


def _without_folders(path: re.Match[str]) -> str:
    last = re.split(r"[\\/]", path[0])[-1]
    return f"<folder>/{last}" if _LIBRARY_FILE.fullmatch(last) else "<path>"


def without_private_text(text: str) -> str:
    """One line. Of a path it keeps only the name of a library's or a program's file."""
    text = " ".join(text.split())
    for name in _names():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return shortened(_PATH.sub(_without_folders, text), _LONGEST)


def _system(findings: Findings) -> str:
    gpu = devices.identify(findings.device)
    parts = [f"{platform.system()} {platform.machine()}", f"Python {platform.python_version()}"]
    if gpu.runtime:
        parts.append(f"{'ROCm' if gpu.kind == 'amd' else 'CUDA'} {gpu.runtime}")
    if gpu.kind == "cpu":
        parts.append(hardware(findings.device))
    return ", ".join(parts)


def _advice(findings: Findings) -> list[str]:
    gpu, states = devices.identify(findings.device), {row.state for row in findings.rows}
    advice = machine_advice(gpu)
    if findings.is_triton_broken and PASSED in states:
        advice.append(f"Triton is installed, but none of its kernels worked. {triton_remedy(gpu)}")
    failed = {row.kernel for row in findings.rows if row.state in FAILURES and row.kernel in table.KERNELS}
    if in_use := sorted(failed - {kernel_id for kernel_id, _ in settings.demotions(gpu)}):
        advice.append(f"To keep layers off what failed, run `quantloader doctor --disable {' '.join(in_use)}`.")
    if findings.store_error:
        advice.append(
            f"The demotions could not be stored ({without_private_text(findings.store_error)}). "
            "Set QUANTLOADER_CACHE to a folder that you can write to, for ComfyUI too, and run this again."
        )
    elif settings.demotions(gpu):
        advice.append(
            "Restart ComfyUI, and layers will take the next kernel in place of a demoted one. A seed's picture may "
            "change slightly. `quantloader doctor --reset` undoes that."
        )
    if states.intersection(FAILURES) or settings.demotions(gpu):
        advice.append("Please send this whole report to quantloader's maintainers.")
    if NO_ROOM in states:
        advice.append("Some rows ran out of memory. Close ComfyUI and other programs, and run this again.")
    if CUT in states and not findings.was_cancelled:
        advice.append(f"The rows marked cut did not fit in the time. Add `--minutes {2 * findings.minutes:g}`.")
    return advice


def _layer_text(row: Row) -> str:
    return "{}x{} {}".format(*row.shape, row.dtype)


def _kernel_line(row: Row, lengths: list[int]) -> list[str]:
    cells = dict.fromkeys(["dB", *lengths, "share"], "")
    for tokens, timing in zip(row.tokens, row.figures.get("timings", ()), strict=False):
        ours, with_lora, stock = (timing[key] for key in ("seconds", "lora_seconds", "stock_seconds"))
        cells["dB"] = f"{row.figures['accuracy_db']:.1f}"
        cells[tokens] = f"{milliseconds(ours)} / {milliseconds(with_lora)} / {milliseconds(stock) if stock else '-'}"
        if timing["tokens"] != tokens:
            cells[tokens] += f" (room for {timing['tokens']:,})"
        if stock:
            cells["share"] = f"{ours / stock:.2f} / {with_lora / stock:.2f}{'' if stock_reads(row.format) else ' *'}"
    return [row.kernel, row.backend, row.format, _layer_text(row), row.state, *cells.values()]


def _transfers_line(row: Row | None) -> str:
    if row is None:
        return "Transfers: not checked."
    if row.state != PASSED:
        return f"Transfers: {row.state}."
    pinned = "memory could not be pinned" if row.detail else f"{row.figures['pinned_gbps']:.1f} GB/s pinned"
    return (
        f"Transfers: passed; {row.figures['pageable_gbps']:.1f} GB/s from ordinary memory, {pinned}; "
        f"{row.figures['hidden_share']:.0%} of a copy hides behind compute."
    )


def _details(findings: Findings) -> list[str]:
    """Rows with the same words share a line. The failures come first."""
    alike = defaultdict(list)
    for row in sorted(findings.rows, key=lambda row: row.state not in FAILURES):
        name = f"{row.kernel} with {row.backend}, {row.format}, {_layer_text(row)}" if row.format else row.kernel
        if row.detail:
            alike[row.state, without_private_text(row.detail)].append(name)
    lines = []
    for (state, detail), names in alike.items():
        more = f"; and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        quoted = detail.replace("`", "'")  # As code, so that a page shows it as it is.
        lines.append(f"{'; '.join(names[:_MOST_NAMED])}{more}: {state}, `{quoted}`")
    return lines


def _split_rows(findings: Findings) -> tuple[list[Row], Row | None]:
    """The kernels' rows, and that of the transfers."""
    copies = next((row for row in findings.rows if row.kernel == TRANSFERS), None)
    return [row for row in findings.rows if row is not copies], copies


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def as_text(findings: Findings) -> str:
    rows, copies = _split_rows(findings)
    counts = ", ".join(f"{count} {state}" for state, count in Counter(row.state for row in findings.rows).most_common())
    ending = "cancelled after" if findings.was_cancelled else "in"
    facts = [
        *machine_lines(devices.identify(findings.device)),
        f"System: {_system(findings)}",
        f"Options: activations={findings.activations}",
        f"Result: {counts}; {ending} {findings.seconds:.0f} s of {findings.minutes:g} min",
    ]
    lengths = sorted({tokens for row in rows for tokens in row.tokens})
    header = ["Kernel", "Backend", "Format", "Layer", "Check", "dB", *(f"{n:,} tokens" for n in lengths), "Of stock"]
    kernels = markdown_table(header, [_kernel_line(row, lengths) for row in rows])
    parts = [_bullets(facts), kernels, _LEGEND, _transfers_line(copies)]
    for title, lines in (("Details", _details(findings)), ("What to do", _advice(findings))):
        if lines:
            parts.append(f"{title}:\n{_bullets(lines)}")
    return "\n\n".join(parts)


def _row_json(row: Row) -> dict[str, Any]:
    fields = asdict(row) | {"detail": without_private_text(row.detail)}
    del fields["kernel"], fields["figures"]
    return {"route": row.kernel, **fields, **row.figures}


def as_json(findings: Findings) -> dict[str, Any]:
    rows, copies = _split_rows(findings)
    return machine_json(findings.device) | {
        "system": _system(findings),
        "minutes": findings.minutes,
        "seconds": round(findings.seconds, 1),
        "cancelled": findings.was_cancelled,
        "routes": [_row_json(row) for row in rows],
        "tiles": [],
        "tuned_tiles": {},
        "transfers": copies and _row_json(copies) | {"megabytes": MEGABYTES},
        "advice": _advice(findings),
    }
