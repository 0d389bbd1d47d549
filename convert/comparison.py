"""The error between two checkpoints, layer by layer, as a table or a plot."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from comfy_kitchen.float_utils import roundup

from ..loaders.checkpoint import LayerSpec, TensorSpec
from ..loaders.errors import CheckpointError, list_briefly, printable, shortened
from ..loaders.open import open_checkpoint
from ..loaders.options import Options
from ..loaders.quantize.integer import format_name
from ..loaders.quantize.rules import model_prefix
from ..loaders.quantize.values import LayerValues, layer_values, not_finite, row_slices
from ..loaders.state_dict import Progress
from .banks import decode_bank
from .write import atomic_file

COMPARISON_VERSION = 1

_FILE_TYPES = ("png", "svg", "pdf")
_WORST_PLOTTED = 12
_PLOT_BYTES = 1 << 20


@dataclass(frozen=True)
class LayerError:
    name: str
    formats: tuple[str, str]
    relative_error: float  # The norm of the difference over the reference's.
    largest_error: float

    @property
    def sqnr_db(self) -> float:
        return decibels(self.relative_error)


@dataclass(frozen=True)
class Comparison:
    reference: str
    other: str
    layers: list[LayerError]  # Worst first. Other tensors than linear layers are listed only if they differ.
    relative_error: float  # Over all the layers that differ.
    only_in_reference: list[str]
    only_in_other: list[str]

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so the `sqnr_db` of identical layers is None."""
        layers = [asdict(each) | {"sqnr_db": each.sqnr_db if each.relative_error else None} for each in self.layers]
        return {"version": COMPARISON_VERSION, **asdict(self), "layers": layers}

    def text(self, top: int | None = None) -> str:
        differing = [layer for layer in self.layers if layer.relative_error]
        lines = [f"{'SQNR dB':>8}  {'error':>8}  {'formats':<26}  layer"] if differing else []
        for layer in differing[:top]:
            formats = " -> ".join(layer.formats)
            lines.append(f"{layer.sqnr_db:8.2f}  {layer.relative_error:8.3%}  {formats:<26}  {layer.name}")
        overall = f", by {decibels(self.relative_error):.2f} dB overall" if differing else ""
        lines.append(f"{len(differing)} of {len(self.layers)} layers differ{overall}.")
        for path, names in ((self.reference, self.only_in_reference), (self.other, self.only_in_other)):
            lines += [f"Only in {path}: {list_briefly(names)}"] if names else []
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self.text()


def decibels(relative_error: float) -> float:
    return -20 * math.log10(relative_error) if relative_error else math.inf


def _relative(noise: float, signal: float) -> float:
    """Against an all-zero reference, any difference counts as total."""
    return math.sqrt(noise / signal) if signal else float(noise > 0)


def _sources(path: str | os.PathLike[str], dialect: str) -> dict[str, LayerValues]:
    checkpoint = open_checkpoint(path, Options(dialect=dialect), rename=True, stream=True)
    sources = layer_values(checkpoint, {})
    taken = {f"{name}.{suffix}" for name in sources for suffix in ("weight", "pre_quant_scale")}
    banks = {
        f"{name}.weight": decode_bank(each) for name, each in checkpoint.kitchen_layers.items() if len(each.shape) == 3
    }
    for key, spec in (checkpoint.tensors | banks).items():
        if key not in taken and spec.dtype.is_floating_point and spec.shape and all(spec.shape):
            sources[key] = LayerValues(checkpoint.path, key, spec.shape, spec)
    return sources


def _format(source: LayerValues) -> str:
    spec = source.spec
    if source.is_recomposed:
        return "svdquant"
    if isinstance(spec, TensorSpec):
        return "fp8" if spec.decoded else str(spec.dtype).removeprefix("torch.")
    return spec.scheme.variant if isinstance(spec, LayerSpec) else format_name(spec)


def _common_shape(a: LayerValues, b: LayerValues) -> tuple[int, ...]:
    """A layer whose file records no logical shape may be larger by its padding."""
    if len(a.shape) == len(b.shape):
        shape = tuple(map(min, a.shape, b.shape))
        if all(
            stored
            in (length, roundup(length, source.spec.scheme.format.group if isinstance(source.spec, LayerSpec) else 1))
            for source in (a, b)
            for stored, length in zip(source.shape, shape, strict=True)
        ):
            return shape
    cause = f"Its shape is {b.shape}, but {a.shape} in {a.path}."
    raise CheckpointError(b.path, cause, "Compare two versions of the same model.", b.name)


def _energies(a: LayerValues, b: LayerValues) -> tuple[float, float, float]:
    """The squared norms of the difference and of `a`, and the largest difference."""
    shape = _common_shape(a, b)
    read_a, read_b = (source.open(torch.device("cpu")) for source in (a, b))
    noise = signal = largest = 0.0
    for rows in row_slices(shape):
        first, second = (read(rows)[..., : shape[-1]].double() for read in (read_a, read_b))
        for source, values in ((a, first), (b, second)):
            if not values.sum().isfinite():
                raise not_finite(source.path, source.name)
        largest = max(largest, second.sub_(first).abs_().max().item())
        noise += second.square_().sum().item()
        signal += first.square_().sum().item()
    return noise, signal, largest


def compare(
    reference: str | os.PathLike[str],
    other: str | os.PathLike[str],
    *,
    dialects: tuple[str, str] = ("auto", "auto"),
    progress: Progress | None = None,
) -> Comparison:
    """Compares the decoded weights of two checkpoints in any formats. Their key prefixes may differ."""
    a, b = _sources(reference, dialects[0]), _sources(other, dialects[1])
    in_a, in_b = model_prefix(a, b), model_prefix(b, a)
    pairs = {name: in_b + name.removeprefix(in_a) for name in a if name.startswith(in_a)}
    pairs = {name: theirs for name, theirs in pairs.items() if theirs in b}
    if not pairs:
        cause = f"It has no layer in common with {Path(reference)}."
        raise CheckpointError(other, cause, "Compare two versions of the same model.")

    layers, all_noise, all_signal = [], 0.0, 0.0
    done, total = 0, sum(math.prod(a[name].shape) for name in pairs)
    for name, theirs in pairs.items():
        noise, signal, largest = _energies(a[name], b[theirs])
        if noise:
            all_noise, all_signal = all_noise + noise, all_signal + signal
        if noise or len(a[name].shape) == 2:
            layers.append(LayerError(name, (_format(a[name]), _format(b[theirs])), _relative(noise, signal), largest))
        done += math.prod(a[name].shape)
        if progress:
            progress(done, total)
    layers.sort(key=lambda layer: (-layer.relative_error, layer.name))
    unpaired = sorted(set(a) - set(pairs)), sorted(set(b) - set(pairs.values()))
    return Comparison(os.fspath(reference), os.fspath(other), layers, _relative(all_noise, all_signal), *unpaired)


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


def _natural_order(name: str) -> list[Any]:
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def save_plot(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    """Each differing layer's SQNR in model order, beside the worst layers by name. Replaces any file at `path`."""
    figure = new_figure(path)
    figure.suptitle(f"{_label(Path(comparison.other).name)} against {_label(Path(comparison.reference).name)}")
    by_order, by_error = figure.subplots(1, 2, width_ratios=(3, 1))
    differing = [layer for layer in comparison.layers if layer.relative_error]

    points = defaultdict(list)
    for place, layer in enumerate(sorted(differing, key=lambda layer: _natural_order(layer.name))):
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

    worst = differing[:_WORST_PLOTTED][::-1]
    errors = [100 * layer.relative_error for layer in worst]
    by_error.barh(range(len(worst)), errors, color=[colours[layer.formats[1]] for layer in worst])
    by_error.set_yticks(range(len(worst)), [_label(layer.name) for layer in worst], fontsize=8)
    by_error.set(xlabel="error in %", title="Worst layers")
    with atomic_file(Path(path), _PLOT_BYTES, overwrite=True) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=120)
