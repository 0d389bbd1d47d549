"""Records what a model's linear layers see while it runs, and how much each one's precision matters."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..loaders.quantize.layer import LayerStatistics
from ..loaders.quantize.rules import block_place, chosen_layers

_ELEMENTS_AT_ONCE = 1 << 24
_NVFP4_ERROR = 0.08  # Relative to the weight.
_NOISE_RANK = 64
_DEPTH_BANDS = 8


@dataclass
class _Inputs:
    squares: torch.Tensor
    peak: torch.Tensor
    tokens: int = 0


def _linear_layers(model: nn.Module) -> dict[str, Any]:
    """ComfyUI's quantized layers do not derive from `nn.Linear`."""
    return {
        name.replace("_orig_mod.", ""): module
        for name, module in model.named_modules()
        if hasattr(module, "in_features") and hasattr(module, "out_features") and hasattr(module, "weight")
    }


@contextmanager
def _hooked(layers: dict[str, Any], names: Iterable[str], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(layers[name].register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def _input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    x = args[0] if args else next(iter(kwargs.values()))
    return x.detach().dequantize() if hasattr(x, "_qdata") else x.detach()


def _depth_bands(names: Iterable[str]) -> dict[str, tuple[str, int]]:
    """Cuts the model into about `_DEPTH_BANDS` runs of neighbouring blocks."""
    places = {name: block_place(name) for name in names}
    blocks = sorted({(place.stack, place.depth) for place in places.values()})
    bands = {block: index * _DEPTH_BANDS // len(blocks) for index, block in enumerate(blocks)}
    return {name: (place.stack, bands[place.stack, place.depth]) for name, place in places.items()}


class Calibrator:
    """Hooks are on a model only inside `recording` and `rank`."""

    def __init__(self) -> None:
        self._inputs: dict[str, _Inputs] = {}
        self._sensitivity: defaultdict[str, float] = defaultdict(float)
        self._rankings = 0
        self._lock = threading.Lock()  # Copies of a model on several GPUs run in threads.

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        layers = _linear_layers(model)
        with _hooked(layers, layers, self._record):
            yield

    def _record(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        x = _input_of(args, kwargs)
        if not x.numel():
            return
        for part in x.reshape(-1, x.shape[-1]).split(max(1, _ELEMENTS_AT_ONCE // x.shape[-1])):
            squares = part.float().square()
            total, peak = squares.sum(0), squares.max().sqrt()
            with self._lock:
                seen = self._inputs.setdefault(name, _Inputs(torch.zeros_like(total), peak))
                seen.squares = seen.squares + total.to(seen.squares.device)
                seen.peak = torch.maximum(seen.peak, peak.to(seen.peak.device))
                seen.tokens += len(part)

    @torch.no_grad()
    def rank(
        self, model: nn.Module, run: Callable[[], torch.Tensor], progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Measures how far NVFP4 in each recorded layer would move the output of `run`, which must be repeatable.

        Running once for each layer would take too long. So noise goes into every layer of one kind, then into every
        layer at one depth, and a layer's share is the product of the two.
        """
        layers = _linear_layers(model)
        shapes = {name: (layer.out_features, layer.in_features) for name, layer in layers.items()}
        names = sorted(chosen_layers(shapes, ()) & set(self._inputs))
        kinds = {name: (place.stack, place.kind) for name in names for place in [block_place(name)]}
        bands = _depth_bands(names)
        groups: defaultdict[tuple[str, str | int], list[str]] = defaultdict(list)
        for name in names:
            groups[kinds[name]].append(name)
            groups[bands[name]].append(name)

        generator = torch.Generator().manual_seed(self._rankings)
        clean, damage = run().float(), {}
        for done, (group, members) in enumerate(groups.items(), 1):
            with _hooked(layers, members, partial(_add_noise, generator)):
                damage[group] = ((run().float() - clean).square().sum() / clean.square().sum()).item()
            if progress:
                progress(done, len(groups))
        if not all(map(math.isfinite, damage.values())):
            return

        shares = {name: damage[bands[name]] / len(groups[bands[name]]) for name in names}
        totals = {kind: sum(shares[name] for name in groups[kind]) for kind in set(kinds.values())}
        with self._lock:
            self._rankings += 1
            for name in names:
                self._sensitivity[name] += damage[kinds[name]] * shares[name] / (totals[kinds[name]] or 1)

    def statistics(self) -> dict[str, LayerStatistics]:
        with self._lock:
            return {
                name: LayerStatistics(
                    (seen.squares / seen.tokens).cpu(),
                    seen.peak.item(),
                    self._sensitivity[name] / (self._rankings or 1),
                )
                for name, seen in self._inputs.items()
            }


def _add_noise(
    generator: torch.Generator, _: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: torch.Tensor
) -> torch.Tensor:
    """What a random error in the weight would add. A low-rank one stands in, so the weight is never touched."""
    x = _input_of(args, kwargs)
    inputs = x.shape[-1]

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(x.device)

    # The weight may be packed or offloaded, but the spread of the layer's response to noise gives each row's norm.
    norms = layer.forward(normal(_NOISE_RANK, inputs).to(x.dtype)).float().std(0)
    down = normal(inputs, _NOISE_RANK) * inputs**-0.5
    up = normal(_NOISE_RANK, len(norms)) * norms * (_NVFP4_ERROR * _NOISE_RANK**-0.5)
    return ((x @ down.to(x.dtype)) @ up.to(x.dtype)).to(y.dtype).add_(y)
