"""The results of `quantloader bench` as a picture: one panel for each workload and token count."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .contest import Row
from .report import milliseconds

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = {
    "ours": "#0072b2",
    "unquantized": "#999999",
    "dequantize": "#e69f00",
    "kitchen": "#009e73",
    "torchao": "#cc79a7",
}
_PANELS_ACROSS = 3


def check_can_plot(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib. Run `pip install matplotlib`, or leave --plot out.") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} does not end in a picture format. Use .png, .svg or .pdf.")


def _draw_panel(axes: Any, rows: Sequence[Row]) -> None:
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


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.
    from matplotlib.patches import Patch

    panels: dict[tuple[str, int], list[Row]] = {}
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
