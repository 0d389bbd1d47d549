"""What is known of a family of models, and which of its layers are several projections stacked by rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from .naming import DiffusersModel, Naming

Shapes = Mapping[str, tuple[int, int]]  # Of each 2-D weight, by layer name.


@dataclass(frozen=True, eq=False)
class Family:
    """Everything but the name and a signature is optional.

    `kept`, `sensitive`, `stacks` and `optional` are regular expressions, each for whole dotted parts of a name.
    """

    name: str
    signatures: tuple[str, ...]  # Linear layers, any one of which tells the family. `#` stands for each number.
    prefixes: tuple[str, ...] = ()  # What its files put before the model's names, beyond the usual.
    kept: tuple[str, ...] = ()  # Layers that are never quantized unasked.
    sensitive: tuple[str, ...] = ()  # Layers that get no fewer than 8 bits, and unquantized activations.
    stacks: tuple[str, ...] = ()  # Numbered runs of layers that count as blocks, though they are not called so.
    # From the end of a layer's name to a function that gives its parts' heights, from its rows and columns.
    fused: Mapping[str, Callable[[int, int], tuple[int, ...]]] = field(default_factory=dict)
    diffusers: tuple[DiffusersModel, ...] = ()  # The first whose signature fits is the one.
    other_names: Callable[[Collection[str]], Iterable[Naming]] | None = None  # For LoRAs, given the model's modules.
    optional: tuple[str, ...] = ()  # Where its variants differ, so that a LoRA for one may not fit another there.


_QKV = re.compile(r"qkv|qkv_proj|to_qkv|w_?qkv", re.IGNORECASE)
_HALVES = re.compile(r"gate_up|gate_up_proj|w12|w13|(?:\w+_)?kv|kv_proj", re.IGNORECASE)
_OUTPUT_PROJECTIONS = ("o_proj", "proj", "out", "out_proj", "to_out.0", "o")


def fused_parts(name: str, shapes: Shapes, family: Family) -> tuple[int, ...]:
    """The rows in each part of a fused projection. Other layers have one part."""
    rows, columns = shapes[name]
    for ending, heights in family.fused.items():
        if name.endswith(f".{ending}"):
            return heights(rows, columns)
    owner, _, last = name.rpartition(".")
    if _HALVES.fullmatch(last) and rows % 2 == 0:
        return rows // 2, rows // 2
    if _QKV.fullmatch(last):
        # With grouped-query attention, k and v are narrower than q, whose width the output projection gives.
        outputs = (shapes[key][1] for part in _OUTPUT_PROJECTIONS if (key := f"{owner}.{part}") in shapes)
        for query in (*outputs, *([rows // 3] if rows % 3 == 0 else []), columns):
            if query < rows and (rows - query) % 2 == 0:
                return query, (rows - query) // 2, (rows - query) // 2
    return (rows,)


def part_heights(name: str, count: int, shapes: Shapes, family: Family) -> tuple[int, ...]:
    """For a layer that is known to have at least `count` parts. Where no rule gives their rows, they are equal."""
    heights = fused_parts(name, shapes, family)
    return heights if len(heights) >= count else (shapes[name][0] // count,) * count
