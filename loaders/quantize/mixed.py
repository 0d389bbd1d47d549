"""Which layers of a mixed model get FP8: those that gain most for each byte that it costs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from ...ops.quantizers import scheme_for
from .rules import Shapes, block_place
from .values import LayerValues

_DEFAULT_FP8_SHARE = 1 / 3  # Of the quantized weights, when no size is asked for.

# Without calibration: layers that write to the residual stream pass their error on undamped.
_GUESSES = (
    (re.compile(r"\.(?:o|v|\w*attn\.proj|o_proj|v_proj|out_proj|to_v|to_out\.0|to_add_out)$"), 3.0),
    (re.compile(r"\.(?:2|fc2|w2|wo|linear2|down_proj|proj_out)$"), 2.0),
)
_OUTER_BLOCK_FACTOR = 2.0


def fp8_costs(sources: Mapping[str, LayerValues]) -> dict[str, int]:
    """The bytes that FP8 takes over NVFP4. A layer that the source holds in NVFP4 has nothing to gain."""
    return {
        name: scheme_for("fp8-tensor", source.matrix_shape).nbytes - scheme_for("nvfp4", source.matrix_shape).nbytes
        for name, source in sources.items()
        if source.format != "nvfp4"
    }


def default_budget(costs: Mapping[str, int]) -> float:
    return sum(costs.values()) * _DEFAULT_FP8_SHARE


def guessed_gains(shapes: Shapes) -> dict[str, float]:
    places = {name: block_place(name) for name in shapes}
    last = {place.stack: place.depth for place in sorted(places.values())}
    gains = {}
    for name, shape in shapes.items():
        by_type = next((factor for pattern, factor in _GUESSES if pattern.search(name)), 1.0)
        by_depth = _OUTER_BLOCK_FACTOR if places[name].depth in (0, last[places[name].stack]) else 1.0
        gains[name] = by_type * by_depth * math.prod(shape)
    return gains


def best_within(gains: Mapping[str, float], costs: Mapping[str, int], budget: float) -> set[str]:
    chosen = set()
    for name in sorted(gains, key=lambda name: (-gains[name] / max(costs[name], 1), name)):
        if costs[name] <= budget:
            chosen.add(name)
            budget -= costs[name]
    return chosen
