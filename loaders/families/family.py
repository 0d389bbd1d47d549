"""What a family's file may say about its models. Everything but the name and a signature is optional.

Layers that are several projections in one, stacked by rows.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from ..checkpoint import KitchenLayerSpec, LayerSpec, TensorSpec

Spec = LayerSpec | KitchenLayerSpec | TensorSpec

NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def under(theirs: str, original: str, names: Mapping[str, str]) -> dict[str, str]:
    """Rows of a `Naming`, for what lies inside one module."""
    return {f"{theirs}.{key}": f"{original}.{value}" for key, value in names.items()}


def look_up(table: Mapping[str, str], name: str) -> tuple[str, str] | None:
    """The table's row for this name, and its value with the block's number filled in."""
    if name in table:
        return name, table[name]
    if (number := NUMBER.search(name)) and (row := NUMBER.sub("#", name, count=1)) in table:
        return row, table[row].replace("#", number[0])
    return None


@dataclass(frozen=True)
class Naming:
    """Another library's names for a model.

    A row maps a module, or one whole key, to its original name. `#` stands for a block's number. Where several modules
    map to one, they are its parts in row order.
    """

    names: Mapping[str, str]
    swapped: tuple[str, ...] = ()  # Original names whose two halves of rows it has the other way round.


@dataclass(frozen=True)
class Renaming:
    """How a whole checkpoint with diffusers' names gets the original ones."""

    signature: tuple[str, ...]  # Keys that only such a checkpoint has together.
    finish: Callable[[dict[str, Spec], str], None] | None = None  # Takes the renamed tensors, and their prefix.


@dataclass(frozen=True, eq=False)
class Family:
    """`kept`, `sensitive`, `stacks` and `optional` are regular expressions, each for whole dotted parts of a name."""

    name: str
    signatures: tuple[str, ...]  # Linear layers, any one of which tells the family. `#` stands for each number.
    prefixes: tuple[str, ...] = ()  # What its files put before the model's names, beyond the usual.
    kept: tuple[str, ...] = ()  # Layers that are never quantized unasked.
    sensitive: tuple[str, ...] = ()  # Layers that get no fewer than 8 bits, and unquantized activations.
    stacks: tuple[str, ...] = ()  # Numbered runs of layers that count as blocks, though they are not called so.
    # From the end of a layer's name to a function that gives its parts' heights, from its rows and columns.
    fused: Mapping[str, Callable[[int, int], tuple[int, ...]]] = field(default_factory=dict)
    diffusers: Naming | None = None
    renaming: Renaming | None = None  # Without one, diffusers' names serve only LoRAs and calibrations.
    other_names: Callable[[Collection[str]], Iterable[Naming]] | None = None  # For LoRAs, given the model's modules.
    optional: tuple[str, ...] = ()  # Where its variants differ, so that a LoRA for one may not fit another there.


Shapes = Mapping[str, tuple[int, int]]  # Of each 2-D weight, by layer name.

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
