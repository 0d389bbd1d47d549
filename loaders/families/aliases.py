"""Every name that another tool may have for a model's modules: for LoRAs and calibrations made with that tool."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from . import PREFIXES
from .family import NUMBER, Family, Naming, Shapes, fused_parts


@dataclass(frozen=True)
class AliasTarget:
    """Where another tool's module lies in the model."""

    module: str
    rows: range | None = None  # Of a fused layer.
    swapped: bool = False  # That tool has this layer's halves the other way round.


def _row_ranges(heights: tuple[int, ...], count: int) -> list[range]:
    """`count` runs of rows. Where the layer has more parts than that, the first run takes several."""
    if count > len(heights):
        return []
    edges = [0, *(sum(heights[:end]) for end in range(len(heights) - count + 1, len(heights) + 1))]
    return [range(edges[index], edges[index + 1]) for index in range(count)]


def _places(
    naming: Naming, modules: dict[str, str], shapes: Shapes, family: Family
) -> Iterator[tuple[str, AliasTarget]]:
    theirs = defaultdict(list)
    for row, original in naming.names.items():
        theirs[original].append(row)
    for name, module in modules.items():
        number = NUMBER.search(name)
        rows = theirs.get(name) or theirs.get(NUMBER.sub("#", name, count=1), [])
        names = [row.replace("#", number[0]) if number else row for row in rows]
        if len(names) == 1:
            yield names[0], AliasTarget(module, swapped=name in naming.swapped)
        elif names and module in shapes:
            ranges = _row_ranges(fused_parts(module, shapes, family), len(names))
            yield from ((alias, AliasTarget(module, part)) for alias, part in zip(names, ranges, strict=False))


def aliases(family: Family, modules: Collection[str], shapes: Shapes) -> Iterator[tuple[str, AliasTarget]]:
    """Each comes without a prefix. The modules' own names are first, and should win where two are the same."""
    bare = {
        module.removeprefix(prefix): module
        for prefix in reversed(PREFIXES)
        for module in modules
        if module.startswith(prefix)
    }
    yield from ((name, AliasTarget(module)) for name, module in bare.items())
    if family.diffusers is not None:
        yield from _places(family.diffusers, bare, shapes, family)
    if family.other_names is not None:
        for naming in family.other_names(bare):
            yield from _places(naming, bare, shapes, family)
