"""Which layers of a mixed model get 8 bits: those that gain most for each byte that it costs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from ..families.family import Shapes
from .rules import block_place
from .values import LayerValues

_DEFAULT_WIDE_SHARE = 1 / 3  # Of the quantized weights, when no size is asked for.

# Without calibration: layers that write to the residual stream pass their error on undamped.
_GUESSES = (
    (re.compile(r"\.(?:o|v|\w*attn\.proj|o_proj|v_proj|out_proj|to_v|to_out\.0|to_add_out)$"), 3.0),
    (re.compile(r"\.(?:2|fc2|w2|wo|linear2|down_proj|proj_out)$"), 2.0),
)
_OUTER_BLOCK_FACTOR = 2.0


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
    """A layer that the source holds in few bits has nothing to gain.

    It still counts towards the whole, so that a file that is mixed already keeps its 8-bit layers.
    """
    sizes = {name: math.prod(source.shape) for name, source in sources.items()}
    costs = {name: size for name, size in sizes.items() if not sources[name].is_narrow}
    return best_within(gains, costs, sum(sizes.values()) * _DEFAULT_WIDE_SHARE)
