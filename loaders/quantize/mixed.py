"""Which layers of a mixed model get FP8: those that gain most for each byte that it costs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from ...ops.quantize import scheme_for
from ..families.family import Shapes
from .rules import block_place
from .values import LayerValues

_DEFAULT_FP8_SHARE = 1 / 3  # Of the quantized weights, when no size is asked for.

# Without calibration: layers that write to the residual stream pass their error on undamped.
_GUESSES = (
    (re.compile(r"\.(?:o|v|\w*attn\.proj|o_proj|v_proj|out_proj|to_v|to_out\.0|to_add_out)$"), 3.0),
    (re.compile(r"\.(?:2|fc2|w2|wo|linear2|down_proj|proj_out)$"), 2.0),
)
_OUTER_BLOCK_FACTOR = 2.0


def _extra_bytes(source: LayerValues) -> int:
    return scheme_for("fp8-tensor", source.matrix_shape).nbytes - scheme_for("nvfp4", source.matrix_shape).nbytes


def fp8_costs(sources: Mapping[str, LayerValues]) -> dict[str, int]:
    """The bytes that FP8 takes over NVFP4. A layer that the source holds in 4 bits has nothing to gain."""
    return {name: _extra_bytes(source) for name, source in sources.items() if not source.has_four_bits}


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
    """A layer that has no cost is no candidate."""
    chosen = set()
    for name in sorted(gains.keys() & costs.keys(), key=lambda name: (-gains[name] / max(costs[name], 1), name)):
        if costs[name] <= budget:
            chosen.add(name)
            budget -= costs[name]
    return chosen


def default_choice(sources: Mapping[str, LayerValues], gains: Mapping[str, float]) -> set[str]:
    """The share is of all the layers, so that a file that is mixed already keeps its 8-bit ones."""
    return best_within(gains, fp8_costs(sources), sum(map(_extra_bytes, sources.values())) * _DEFAULT_FP8_SHARE)
