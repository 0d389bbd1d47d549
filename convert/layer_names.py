"""A layer may go by several names: the model's original one, its file's, and another library's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..loaders.families.aliases import aliases
from ..loaders.quantize.rules import main_family, matches, model_prefix
from ..loaders.quantize.values import layer_values, shapes_of
from ..loaders.spec import Reading
from .calibration_file import statistics_for
from .calibration_statistics import Calibration


def is_named(reading: Reading, name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the name that the layer is written under, or one that `inspect` lists for it."""
    return any(matches(each, patterns) for each in (name, *reading.stored_names.get(name, ())))


def calibration_for(path: Path, reading: Reading) -> Calibration:
    """A calibration by layer name, under whichever names it was recorded."""
    shapes = shapes_of(layer_values(reading, {}))
    layers = {name: name for name in shapes}
    for name in shapes:
        for stored in reading.stored_names.get(name, ()):
            layers.setdefault(stored, name)
    for alias, place in aliases(main_family(shapes), shapes, shapes):
        layers.setdefault(alias, place.module)
    recorded = statistics_for(path, {alias: shapes[name] for alias, name in layers.items()})
    parts = defaultdict(list)
    for alias, statistics in recorded.items():
        parts[layers[alias]].append(statistics)
    # The parts of a fused layer saw the same input, and their errors add up.
    joined = {
        name: replace(seen[0], sensitivity=sum(each.sensitivity for each in seen)) for name, seen in parts.items()
    }
    prefix = model_prefix(reading.tensors, recorded.fingerprint)
    return Calibration(joined, recorded.runs, {prefix + key: values for key, values in recorded.fingerprint.items()})
