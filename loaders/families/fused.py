"""Layers that are several projections in one, stacked by rows."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .family import Family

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
