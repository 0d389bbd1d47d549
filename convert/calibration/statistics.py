"""The statistics of a layer's inputs, and how they are merged with those of another call or run.

A layer's matrix of second moments would take 50 GB for all of Wan 14B. Only its strongest directions are kept, and
whatever they leave of each channel's energy is taken to be independent of the other channels.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...loaders.quantize.layer import LayerStatistics
from .fingerprint import Fingerprint, are_different_models, merge_fingerprints

RANK = 320  # The most that keeps the file of a Wan 14B for image to video under 2 GB.
_SAMPLED_TOKENS = 2048  # Of each call, for the directions. Energies and peaks come from every token.
_ELEMENTS_AT_ONCE = 1 << 24
# A smaller share of new tokens shrinks the old directions by too little for float16 to show, so they would only grow.
_LEAST_SHARE_FOR_FLOAT16 = 1 / 256


def own_name(name: str) -> str:
    """Without what torch.compile puts into it."""
    return name.replace("_orig_mod.", "")


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """ComfyUI's quantized layers do not derive from `nn.Linear`."""
    return {
        own_name(name): module
        for name, module in model.named_modules()
        if hasattr(module, "in_features") and hasattr(module, "out_features") and hasattr(module, "weight")
    }


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    x = args[0] if args else next(iter(kwargs.values()))
    return x.detach().dequantize() if hasattr(x, "_qdata") else x.detach()


class Calibration(dict[str, LayerStatistics]):
    """Each layer's statistics by name, and where they came from."""

    def __init__(
        self,
        layers: Mapping[str, LayerStatistics] | None = None,
        runs: int = 0,
        fingerprint: Fingerprint | None = None,
    ) -> None:
        super().__init__(layers or {})
        self.runs = runs  # Finished sampling runs.
        self.fingerprint = dict(fingerprint or {})
        self.samplings: dict[str, str] = {}  # For each that a node added: its `signature`, and a digest of its prompt.

    def copy(self) -> Calibration:
        copy = Calibration(self, self.runs, self.fingerprint)
        copy.samplings = dict(self.samplings)
        return copy

    def merged(self, other: Calibration) -> Calibration:
        """As if both had been recorded in one."""
        both = self.copy()
        both.take_from(other.copy())
        return both

    def take_from(self, other: Calibration) -> None:
        """Merges `other` into this one and empties it, a layer at a time, so that no third copy is held."""
        shared = self.keys() & other.keys()
        same_widths = all(self[name].mean_square.shape == other[name].mean_square.shape for name in shared)
        if not same_widths or are_different_models(self.fingerprint, other.fingerprint):
            raise ValueError("These calibrations were recorded on different models, so they cannot be merged.")
        for name in list(other):
            layer = other.pop(name)
            self[name] = merge_statistics(self[name], layer) if name in shared else layer
        self.runs += other.runs
        self.fingerprint = merge_fingerprints(self.fingerprint, other.fingerprint)
        self.samplings |= other.samplings


def measure_inputs(x: torch.Tensor, generator: torch.Generator) -> LayerStatistics:
    """Of one call's input, [tokens, channels], on its device. `merge_statistics` compresses it."""
    squares = torch.zeros(x.shape[1], dtype=torch.float32, device=x.device)
    for part in x.split(max(1, _ELEMENTS_AT_ONCE // x.shape[1])):
        squares += part.to(torch.float32, copy=True).square_().sum(0)
    low, high = torch.aminmax(x)
    chosen = torch.randperm(len(x), generator=generator, device="cpu")[:_SAMPLED_TOKENS]
    sample = x[chosen.to(x.device)].float()
    mean_square = squares / len(x)
    # A few tokens may hold nearly all of a channel's energy. If the sample misses them, that energy must not be taken
    # to move with the other channels, or error feedback would bend every weight to make up for this one column.
    sample *= _reciprocal(torch.maximum(sample.norm(dim=0), (mean_square * len(sample)).sqrt()))
    return LayerStatistics(mean_square, torch.maximum(-low, high).item(), directions=sample, tokens=len(x))


def _reciprocal(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values > torch.finfo(values.dtype).tiny, values.reciprocal(), 0.0)


def _compress_directions(rows: torch.Tensor) -> torch.Tensor:
    """At most `RANK` rows with nearly the same `rows.T @ rows`, and never more along any direction.

    This is one step of subspace iteration, started from the first rows: the directions found so far.
    """
    rank = min(RANK, rows.shape[1])
    if len(rows) <= rank:
        return rows
    overlaps = rows @ rows[:rank].T
    basis = torch.linalg.qr(overlaps if overlaps.is_cuda else overlaps.cpu()).Q  # Other accelerators lack QR.
    return basis.T.to(rows.device) @ rows


def clamp_directions(directions: torch.Tensor) -> torch.Tensor:
    """In float32, with no column's norm above 1: that is a channel's correlation with itself."""
    directions = directions.float()
    return directions / directions.norm(dim=0).clamp(min=1)


def _shares(first: int, second: int) -> tuple[float, float]:
    return (first / (first + second), second / (first + second)) if first or second else (0.5, 0.5)


def merge_statistics(first: LayerStatistics | None, second: LayerStatistics) -> LayerStatistics:
    """Both, weighted by their tokens. The work is done on the device of `second`, and the result is on the CPU."""
    device = second.mean_square.device
    if first is None:
        first = LayerStatistics(second.mean_square, 0.0)
    # A file of version 1 has no count of tokens and no directions, so anything newer outweighs it.
    shares = _shares(first.tokens, second.tokens)
    parts = list(zip((first, second), shares, strict=True))
    energies = [part.mean_square.to(device) * share for part, share in parts]
    mean_square = energies[0] + energies[1]
    rows = [
        part.directions.to(device) * (energy * _reciprocal(mean_square)).sqrt()
        for (part, _), energy in zip(parts, energies, strict=True)
        if part.directions is not None
    ]
    dtype = torch.float32 if shares[1] < _LEAST_SHARE_FOR_FLOAT16 else torch.float16
    directions = clamp_directions(_compress_directions(torch.cat(rows))).to("cpu", dtype) if rows else None
    total = replace(first, peak=max(first.peak, second.peak), tokens=first.tokens + second.tokens)
    return add_ranking(
        replace(total, mean_square=mean_square.cpu(), directions=directions), second.sensitivity, second.rankings
    )


def add_ranking(layer: LayerStatistics, sensitivity: float, rankings: int = 1) -> LayerStatistics:
    """With further measurements of its sensitivity, whose mean is given."""
    old, new = _shares(layer.rankings, rankings)
    return replace(layer, sensitivity=old * layer.sensitivity + new * sensitivity, rankings=layer.rankings + rankings)
