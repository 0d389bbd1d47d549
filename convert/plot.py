"""A comparison as a picture."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..loaders.errors import printable, shortened
from .comparison import Comparison
from .write import atomic_file

_FILE_TYPES = ("png", "svg", "pdf")
_WORST = 12
_ROOM = 1 << 20


def new_figure(path: str | os.PathLike[str]) -> Any:
    """Raises at once for a plot that could not be saved, so that no comparison is run in vain."""
    if Path(path).suffix[1:].lower() not in _FILE_TYPES:
        raise ValueError(f"{path} must end in .png, .svg or .pdf.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("A plot needs matplotlib. Install it with: python -m pip install matplotlib") from None
    return Figure(figsize=(12, 4.5), layout="constrained")


def _label(text: str) -> str:
    return printable(shortened(text, 48)).replace("$", r"\$")


def _natural(name: str) -> list[Any]:
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def save_plot(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    """Each differing layer's SQNR in model order, beside the worst layers by name. Replaces any file at `path`."""
    figure = new_figure(path)
    figure.suptitle(f"{_label(Path(comparison.other).name)} against {_label(Path(comparison.reference).name)}")
    by_order, by_error = figure.subplots(1, 2, width_ratios=(3, 1))
    differing = [layer for layer in comparison.layers if layer.relative_error]

    points = defaultdict(list)
    for place, layer in enumerate(sorted(differing, key=lambda layer: _natural(layer.name))):
        points[layer.formats[1]].append((place, layer.sqnr_db))
    colours = {format: f"C{index}" for index, format in enumerate(sorted(points))}
    for format, colour in colours.items():
        by_order.scatter(*zip(*points[format], strict=True), s=14, color=colour, label=_label(format))
    by_order.set(xlabel="layers that differ, in model order", ylabel="SQNR in dB (higher is better)")
    by_order.grid(alpha=0.3)
    if differing:
        by_order.legend()
    else:
        by_order.set_title("No layer differs")

    worst = differing[:_WORST][::-1]
    errors = [100 * layer.relative_error for layer in worst]
    by_error.barh(range(len(worst)), errors, color=[colours[layer.formats[1]] for layer in worst])
    by_error.set_yticks(range(len(worst)), [_label(layer.name) for layer in worst], fontsize=8)
    by_error.set(xlabel="error in %", title="Worst layers")
    with atomic_file(Path(path), _ROOM, overwrite=True) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=120)
