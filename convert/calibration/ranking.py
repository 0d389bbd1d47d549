"""How much each layer's precision matters to a model's output.

Running the model once for each layer would take too long. So noise goes into every layer of one kind, then into every
layer at one depth, and a layer's share is the product of the two.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ...loaders.quantize.rules import block_place, chosen_layers
from .statistics import input_of

_NVFP4_ERROR = 0.08  # Relative to the weight.
_NOISE_RANK = 64
_DEPTH_BANDS = 8


@contextmanager
def _hooked(layers: dict[str, Any], names: Iterable[str], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(layers[name].register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def _depth_bands(names: Iterable[str]) -> dict[str, tuple[str, int]]:
    """Cuts the model into about `_DEPTH_BANDS` runs of neighbouring blocks."""
    places = {name: block_place(name) for name in names}
    blocks = sorted({(place.stack, place.depth) for place in places.values()})
    bands = {block: index * _DEPTH_BANDS // len(blocks) for index, block in enumerate(blocks)}
    return {name: (place.stack, bands[place.stack, place.depth]) for name, place in places.items()}


@torch.no_grad()
def measure_sensitivities(
    layers: dict[str, Any],
    recorded: set[str],
    run: Callable[[], torch.Tensor],
    seed: int,
    progress: Callable[[int, int], None] | None,
) -> dict[str, float]:
    """Of the layers that `run` calls. Nothing if the model's output is not finite, or a cache skips the passes."""
    called: set[str] = set()

    def note_call(name: str, *_: Any) -> None:
        called.add(name)

    with _hooked(layers, layers, note_call):
        clean = run().float()
    shapes = {name: (layer.out_features, layer.in_features) for name, layer in layers.items()}
    names = sorted(chosen_layers(shapes, ()) & recorded & called)
    kinds = {name: (place.stack, place.kind) for name in names for place in [block_place(name)]}
    bands = _depth_bands(names)
    groups: defaultdict[tuple[str, str | int], list[str]] = defaultdict(list)
    for name in names:
        groups[kinds[name]].append(name)
        groups[bands[name]].append(name)

    generator, damage = torch.Generator().manual_seed(seed), {}
    was_skipped = False
    for done, (group, members) in enumerate(groups.items(), 1):
        called.clear()
        with _hooked(layers, members, partial(_add_noise, generator)), _hooked(layers, members, note_call):
            damage[group] = ((run().float() - clean).square().sum() / clean.square().sum()).item()
        was_skipped |= not called
        if progress:
            progress(done, len(groups))
    if not all(map(math.isfinite, damage.values())):
        return {}
    if was_skipped:
        logging.warning("quantloader: a step cache skipped layers, so they were not ranked. Bypass it to rank them.")
        return {}

    shares = {name: damage[bands[name]] / len(groups[bands[name]]) for name in names}
    totals = {kind: sum(shares[name] for name in groups[kind]) for kind in set(kinds.values())}
    return {name: damage[kinds[name]] * shares[name] / (totals[kinds[name]] or 1) for name in names}


def _add_noise(
    generator: torch.Generator, _: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: torch.Tensor
) -> torch.Tensor:
    """What a random error in the weight would add. A low-rank one stands in, so the weight is never touched."""
    x = input_of(args, kwargs)
    inputs = x.shape[-1]

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(x.device)

    # The weight may be packed or offloaded, but the spread of the layer's response to noise gives each row's norm.
    norms = layer.forward(normal(_NOISE_RANK, inputs).to(x.dtype)).float().std(0)
    down = normal(inputs, _NOISE_RANK) * inputs**-0.5
    up = normal(_NOISE_RANK, len(norms)) * norms * (_NVFP4_ERROR * _NOISE_RANK**-0.5)
    projected = (x @ down.to(x.dtype)).reshape(-1, _NOISE_RANK)
    y = y.contiguous()
    y.view(-1, len(norms)).addmm_(projected.to(y.dtype), up.to(y.dtype))  # A copy of `y` can take gigabytes.
    return y
