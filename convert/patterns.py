"""A layer may go by several names: the model's original one, its file's, and another library's.

What each of the user's patterns matched, since `blocks.1` matches more than most people mean.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..loaders.checkpoint import Checkpoint, Notice
from ..loaders.errors import shortened
from ..loaders.families.aliases import aliases
from ..loaders.quantize.rules import main_family, matches, model_prefix
from ..loaders.quantize.values import layer_values, shapes_of
from .banks import bank_names
from .calibration.file import statistics_for
from .calibration.statistics import Calibration
from .recipe import Recipe


def is_named(checkpoint: Checkpoint, name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the name that the layer is written under, or one that `inspect` lists for it."""
    return any(matches(each, patterns) for each in (name, *checkpoint.stored_names.get(name, ())))


def calibration_for(path: Path, checkpoint: Checkpoint) -> Calibration:
    """A calibration by layer name, under whichever names it was recorded."""
    shapes = shapes_of(layer_values(checkpoint, {}))
    layers = {name: name for name in shapes}
    for name in shapes:
        for stored in checkpoint.stored_names.get(name, ()):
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
    prefix = model_prefix(checkpoint.tensors, recorded.fingerprint)
    return Calibration(joined, recorded.runs, {prefix + key: values for key, values in recorded.fingerprint.items()})


_FIRST_NUMBER = re.compile(r"(.+?)\.([0-9]+)(?:\.|$)")
_MOST_PLACES = 6


def _ranges(numbers: Iterable[int]) -> str:
    """Like "1, 10-19"."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and number == spans[-1][1] + 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


@dataclass(frozen=True)
class PatternMatch:
    option: str
    pattern: str
    layers: list[str]

    def _places(self) -> str:
        blocks, outside = defaultdict(set), []
        for name in self.layers:
            if found := _FIRST_NUMBER.match(name):
                blocks[found[1]].add(int(found[2]))
            else:
                outside.append(name)
        places = [f"{stack} {_ranges(numbers)}" for stack, numbers in blocks.items()] + outside
        if len(places) > _MOST_PLACES:
            places[_MOST_PLACES:] = [f"and {len(places) - _MOST_PLACES} more"]
        return "; ".join(map(shortened, places))

    def __str__(self) -> str:
        start = f'{self.option} "{shortened(self.pattern)}" matches'
        if len(self.layers) > 1:
            return f"{start} {len(self.layers)} layers, in {self._places()}"
        return f"{start} {shortened(self.layers[0]) if self.layers else 'no layer'}"

    def notices(self) -> list[Notice]:
        longer_number = re.compile(re.escape(self.pattern) + "[0-9]")
        if not re.search(r"\.[0-9]+$", self.pattern) or not any(map(longer_number.search, self.layers)):
            return []
        pattern = shortened(self.pattern)
        return [Notice(f'"{pattern}" also matches longer numbers.', f'For that one alone, write "{pattern}."')]


def pattern_matches(checkpoint: Checkpoint, recipe: Recipe) -> list[PatternMatch]:
    patterns = {"keep": recipe.keep, "include": recipe.include, "layer_formats": tuple(dict(recipe.layer_formats))}
    names = sorted({*layer_values(checkpoint, {}), *bank_names(checkpoint)})
    return [
        PatternMatch(option, pattern, [name for name in names if is_named(checkpoint, name, [pattern])])
        for option, given in patterns.items()
        for pattern in given
    ]
