"""Which layers each of the user's patterns matches, in words, since `blocks.1` matches more than most people mean."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..loaders.checkpoint import Checkpoint, Notice
from ..loaders.errors import shortened
from ..loaders.quantize.rules import matches
from ..loaders.quantize.values import layer_values
from .banks import bank_names
from .recipe import Recipe

_FIRST_NUMBER = re.compile(r"(.+?)\.([0-9]+)(?:\.|$)")
_MOST_PLACES = 6


def is_named(checkpoint: Checkpoint, name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the name that the layer is written under, or one that `inspect` lists for it."""
    return any(matches(each, patterns) for each in (name, *checkpoint.stored_names.get(name, ())))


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
