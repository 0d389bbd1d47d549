"""Every name that another tool may have for a model's modules: for LoRAs and calibrations made with that tool."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from . import PREFIXES
from .family import Family, Shapes, part_heights
from .naming import Naming, Translator, modules_of


@dataclass(frozen=True)
class AliasTarget:
    """Where another tool's module lies in the model."""

    module: str
    rows: range | None = None  # Of a fused layer.
    swapped: bool = False  # That tool has this layer's halves the other way round.


def _row_ranges(heights: tuple[int, ...], count: int) -> list[range]:
    """`count` runs of rows. Where the layer has more parts than that, the first run takes several."""
    edges = [0, *(sum(heights[:end]) for end in range(len(heights) - count + 1, len(heights) + 1))]
    return [range(edges[index], edges[index + 1]) for index in range(count)]


def _places(
    naming: Naming, modules: dict[str, str], shapes: Shapes, family: Family
) -> Iterator[tuple[str, AliasTarget]]:
    translator = Translator(naming, to_original=False)
    for name, module in modules.items():
        link = translator.find(name)
        if len(link.sources) > 1 or link.order:  # The other tool's layer is not one run of this one's rows.
            continue
        if len(link.targets) > 1 and module in shapes:
            ranges = _row_ranges(part_heights(module, len(link.targets), shapes, family), len(link.targets))
            yield from ((alias, AliasTarget(module, part)) for alias, part in zip(link.targets, ranges, strict=True))
        elif len(link.targets) == 1 and link.targets[0] != name:
            yield link.targets[0], AliasTarget(module, swapped=link.swapped)


def aliases(family: Family, modules: Collection[str], shapes: Shapes) -> Iterator[tuple[str, AliasTarget]]:
    """Each comes without a prefix. The modules' own names are first, and should win where two are the same."""
    bare = {
        module.removeprefix(prefix): module
        for prefix in reversed(PREFIXES)
        for module in modules
        if module.startswith(prefix)
    }
    yield from ((name, AliasTarget(module)) for name, module in bare.items())
    for model in family.diffusers:
        respelled = {model.respell(name): module for name, module in bare.items()}
        yield from _places(model.naming_for(modules_of(respelled)), respelled, shapes, family)
    if family.other_names is not None:
        for naming in family.other_names(bare):
            yield from _places(naming, bare, shapes, family)
