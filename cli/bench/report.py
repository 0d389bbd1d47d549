"""The results of `quantloader bench` as a Markdown table, as JSON and as a picture."""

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
from .contest import Result, Settings

JSON_VERSION = 1

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = {
    "ours": "#0072b2",
    "unquantized": "#999999",
    "dequantize": "#e69f00",
    "kitchen": "#009e73",
    "torchao": "#cc79a7",
}
_PANELS_ACROSS = 3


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


def table(rows: Sequence[Result]) -> str:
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
        lines.append([*case, row.contender, milliseconds(row.seconds), speed, peak, f"{row.error:.2%}", row.kernel])
    return markdown_table(
        ["Workload", "Tokens", "Format", "Contender", "ms", "Speed", "Peak MiB", "Error", "Kernel"], lines
    )


def as_json(rows: Sequence[Result], settings: Settings) -> dict[str, Any]:
    names = {"device": str(settings.device), "dtype": long_name(settings.dtype)}
    return {
        "version": JSON_VERSION,
        "hardware": hardware(settings.device),
        "packages": _versions(),
        "settings": vars(settings) | names,
        "rows": [{"route" if key == "kernel" else key: value for key, value in asdict(row).items()} for row in rows],
    }


def check_can_plot(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib. Run `pip install matplotlib`, or leave --plot out.") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} does not end in a picture format. Use .png, .svg or .pdf.")


def _draw_panel(axes: Any, rows: Sequence[Result]) -> None:
    labels, position = {}, 0.0
    for format in dict.fromkeys(row.format for row in rows):
        group = [row for row in rows if row.format == format]
        labels[format] = position + (len(group) - 1) / 2
        for row in group:
            bar = axes.barh(position, (row.seconds or 0) * 1e3, height=0.9, color=_COLOURS[row.contender])
            axes.bar_label(bar, [milliseconds(row.seconds) if row.seconds else "failed"], padding=3, fontsize=8)
            position += 1
        position += 0.8
    axes.set_yticks(list(labels.values()), list(labels))
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("milliseconds (shorter is better)")
    axes.set_title(f"{rows[0].workload}, {rows[0].tokens:,} token{'s' * (rows[0].tokens > 1)}", fontsize=11)


def plot(rows: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.
    from matplotlib.patches import Patch

    panels: dict[tuple[str, int], list[Result]] = {}
    for row in rows:
        panels.setdefault((row.workload, row.tokens), []).append(row)
    across = min(len(panels), _PANELS_ACROSS)
    down = -(-len(panels) // across)
    height = 1.2 + 0.19 * max(map(len, panels.values()))
    figure = Figure(figsize=(max(8, 4.4 * across), 1 + height * down), layout="constrained")
    for index, panel in enumerate(panels.values(), 1):
        _draw_panel(figure.add_subplot(down, across, index), panel)
    keys = [Patch(color=_COLOURS[name], label=name) for name in dict.fromkeys(row.contender for row in rows)]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=130)
