"""The results of `quantloader bench` as a Markdown table and as JSON."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ... import __version__
from ...loaders.errors import printable
from ..flags import long_name
from .contest import Row, Settings

JSON_VERSION = 1


def _processor_name() -> str:
    with suppress(OSError):  # On Linux, `platform` knows only the architecture.
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def hardware(device: torch.device) -> str:
    if device.type == "cpu":
        features = f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
        return f"{_processor_name()}, {features}, threads: {torch.get_num_threads()}"
    backend = getattr(torch, device.type)
    return backend.get_device_name(device) if hasattr(backend, "get_device_name") else device.type


def _versions() -> dict[str, str]:
    versions = {"quantloader": __version__, "torch": str(torch.__version__)}
    for package in ("comfy-kitchen", "triton", "triton-windows", "torchao"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def heading(settings: Settings) -> str:
    layers = f"{long_name(settings.dtype)}; matmul={settings.matmul}"
    if settings.lora_rank:
        layers += f"; rank-{settings.lora_rank} LoRA"
    versions = ", ".join(f"{package} {version}" for package, version in _versions().items())
    timing = f"median of {settings.repeats}, {settings.clock} time"
    return f"{hardware(settings.device)}; {layers}; {timing}\n{versions}"


def markdown_table(header: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    """Aligned, so that it reads as well in a terminal as it does pasted into a page."""
    cells = [[printable(str(cell)).replace("|", "/") for cell in line] for line in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def table(rows: Sequence[Row]) -> str:
    baselines = {(row.workload, row.tokens, row.format): row.seconds for row in rows if row.contender == "unquantized"}
    lines = []
    for row in rows:
        case = row.workload, row.tokens, row.format
        if row.seconds is None:
            lines.append([*case, row.contender, "-", "-", "-", "-", f"failed: {row.failure}"])
            continue
        baseline = baselines.get(case)
        speed = f"{baseline / row.seconds:.2f}x" if baseline else "-"
        peak = "-" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:.1f}"
        lines.append([*case, row.contender, milliseconds(row.seconds), speed, peak, f"{row.error:.2%}", row.route])
    return markdown_table(
        ["Workload", "Tokens", "Format", "Contender", "ms", "Speed", "Peak MiB", "Error", "Route"], lines
    )


def as_json(rows: Sequence[Row], settings: Settings) -> dict[str, Any]:
    names = {"device": str(settings.device), "dtype": long_name(settings.dtype)}
    return {
        "version": JSON_VERSION,
        "hardware": hardware(settings.device),
        "packages": _versions(),
        "settings": vars(settings) | names,
        "rows": [asdict(row) for row in rows],
    }
