"""INT8, W6A8 and W4A8 as comfy-kitchen's INT8 GEMM takes them: W = (integers * row_scale) @ H.

H is a block-diagonal Hadamard rotation, and the integers lie in -127..127. With fewer than 8 bits, each is
round(level * group_scale): one of a few levels, times an e4m3 scale that 16 columns share.

The integers being whole, the midpoints between them are multiples of a half. So tables by a value's quarter steps give
its nearest level exactly, and its error under every candidate scale, which `embedding_bag` adds up for each group.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import get_layout_class

from ..decode import code_table
from ..kernels.int8 import hadamard
from .feedback import plan_batches, round_with_feedback
from .rounding import PEAK_OF_ZEROS, block_peaks, fast_argmin, row_chunks

GROUP = 16

_TOP = 127
_BINS_PER_UNIT = 4
_BINS = 2 * (_TOP + 1) * _BINS_PER_UNIT
_LARGEST_BYTE = 0x7E  # Of an e4m3 scale; the next is NaN.
_FIRST_CANDIDATE, _CANDIDATES = -3, 8  # In e4m3 steps from the absmax scale.
_W6_LEVELS = tuple(map(float, range(-31, 32)))  # Stored as 1..63.
_CODEBOOK_SAMPLE = 1 << 15  # Weights.
_LARGEST_GAIN = 1.03


@dataclass(frozen=True)
class RotatedWeight:
    codes: torch.Tensor  # int8 [rows, columns * bits / 8]
    row_scale: torch.Tensor  # float32 [rows]
    group_scale: torch.Tensor | None = None  # The bytes of e4m3 [rows, columns / 16]
    codebook: torch.Tensor | None = None  # float32 [16]: the levels of 4-bit codes


def rotate(values: torch.Tensor, size: int) -> torch.Tensor:
    """values @ H, along the last axis. H is its own inverse."""
    return (values.reshape(-1, size) @ hadamard(size, values.device, values.dtype)).view(values.shape)


class _Levels:
    """The tables of one set of levels. Values are in units of their row's scale, and scales are e4m3 bytes."""

    def __init__(self, levels: tuple[float, ...], device: torch.device) -> None:
        scales = code_table("e4m3", torch.device("cpu"))[: _LARGEST_BYTE + 1]
        integers = scales.outer(torch.tensor(levels, device="cpu")).round().clamp(-_TOP, _TOP)
        centres = (torch.arange(_BINS, device="cpu") + 0.5) / _BINS_PER_UNIT - (_TOP + 1)
        nearest = torch.searchsorted((integers[:, 1:] + integers[:, :-1]) / 2, centres.repeat(len(scales), 1))
        rounded = integers.gather(1, nearest)
        steps = torch.arange(_FIRST_CANDIDATE, _FIRST_CANDIDATE + _CANDIDATES, device="cpu")
        candidates = (torch.arange(len(scales), device="cpu")[:, None] + steps).clamp(1, _LARGEST_BYTE)

        self.reach = (scales * min(-levels[0], levels[-1])).to(device)  # [scale]: the largest magnitude that fits
        self.integers = integers.to(device)  # [scale, level]
        self.nearest = nearest.flatten().to(device, torch.uint8)  # [scale and bin]
        self.rounded = rounded.flatten().to(device)  # [scale and bin]
        self.errors = (rounded - centres).square()[candidates].transpose(1, 2).flatten(0, 1).to(device)

    @staticmethod
    def places(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Indices into the tables, for scales that broadcast to the values."""
        bins = (values + (_TOP + 1)).mul_(_BINS_PER_UNIT).clamp_(0, _BINS - 1).int()
        return bins.add_(scales, alpha=_BINS)

    def choose_scales(self, groups: torch.Tensor, search: bool, cost: torch.Tensor | None = None) -> torch.Tensor:
        """For [groups, 16]. `cost` weights each of the 16 squared errors."""
        absmax = torch.bucketize(block_peaks(groups.abs()), self.reach, out_int32=True).clamp_(1, _LARGEST_BYTE)
        if not search:
            return absmax
        weights = None if cost is None else cost.expand_as(groups).contiguous()
        errors = F.embedding_bag(
            self.places(groups, absmax[:, None]), self.errors, mode="sum", per_sample_weights=weights
        )
        return fast_argmin(errors).add_(absmax).add_(_FIRST_CANDIDATE).clamp_(1, _LARGEST_BYTE)

    def look_up(self, groups: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The nearest level of each value, and its integer."""
        places = self.places(groups, scales[:, None]).view(-1)
        return self.nearest.index_select(0, places).view_as(groups), self.rounded.index_select(0, places).view_as(
            groups
        )

    def dither(self, groups: torch.Tensor, scales: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """One of the two levels around each value, such that its mean over uniform `noise` is the value."""
        nearest, rounded = self.look_up(groups, scales)
        other = (nearest + (groups - rounded).sign()).long().clamp_(0, self.integers.shape[1] - 1)
        gap = (self.integers[scales].gather(1, other) - rounded).abs_()
        return torch.where(noise * gap < (groups - rounded).abs_(), other, nearest).to(torch.uint8)


_levels_on = lru_cache(maxsize=4)(_Levels)


def _codebook(weight: torch.Tensor, rotation: int) -> tuple[float, ...]:
    """Kitchen's choice for a few rows: the levels that its kernels have built in, unless those fit badly."""
    rows = weight[:: -(-weight.numel() // _CODEBOOK_SAMPLE)].to("cpu", torch.float32)
    rows = rows / _nonzero(rows.abs().amax(1, keepdim=True))
    _, params = get_layout_class("AsymW4A8Int8Layout").quantize(rows, convrot_groupsize=rotation)
    return tuple(params.codebook.tolist())


def _nonzero(peaks: torch.Tensor) -> torch.Tensor:
    return torch.where(peaks > 0, peaks, PEAK_OF_ZEROS)


def _pack(levels: torch.Tensor, bits: int) -> torch.Tensor:
    """A row is its low nibbles, an even column's first. With 6 bits the top two follow, four to a byte."""
    if bits == 4:
        return (levels[:, 0::2] | levels[:, 1::2] << 4).view(torch.int8)
    low, high = (levels + 1) & 15, (levels + 1) >> 4
    tops = high[:, 0::4] | high[:, 1::4] << 2 | high[:, 2::4] << 4 | high[:, 3::4] << 6
    return torch.cat([low[:, 0::2] | low[:, 1::2] << 4, tops], 1).view(torch.int8)


class _IntegerGrid:
    """For error feedback, whose tensors are [columns, rows]. A code is the integer itself."""

    def __init__(self, levels: _Levels | None, search: bool, scales: torch.Tensor) -> None:
        self.levels, self.search, self.scales = levels, search, scales

    def start_run(self, columns: torch.Tensor, values: torch.Tensor, cost: torch.Tensor) -> None:
        if self.levels is not None:
            self._run_scales = self.levels.choose_scales(values.T.contiguous(), self.search, cost)
            self.scales[:, columns[:1] // GROUP] = self._run_scales[:, None].to(torch.uint8)

    def round(self, place: int, value: torch.Tensor, code: torch.Tensor) -> torch.Tensor:
        if self.levels is None:
            return torch.round(value, out=code).clamp_(-_TOP, _TOP)
        return torch.index_select(self.levels.rounded, 0, self.levels.places(value, self._run_scales), out=code)


def _gain(values: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    """For each row, what undoes the search's shrinkage. It is under 1%, but unlike noise it adds up over the layers."""
    ratio = values.square().sum(1) / (values * rounded).sum(1)
    return ratio.nan_to_num_(1.0).clamp_(1 / _LARGEST_GAIN, _LARGEST_GAIN)


class _Quantizer:
    """Fills in one weight's codes and scales, a few rows at a time."""

    def __init__(self, weight: torch.Tensor, bits: int, rotation: int, search: bool) -> None:
        self.weight, self.bits, self.rotation, self.search = weight, bits, rotation, search
        (rows, columns), device = weight.shape, weight.device
        self.codebook = _codebook(weight, rotation) if bits == 4 else None
        self.levels = None if bits == 8 else _levels_on(self.codebook or _W6_LEVELS, device)
        self.codes = torch.empty((rows, columns * bits // 8), dtype=torch.int8, device=device)
        self.scales = torch.empty((rows, columns // GROUP), dtype=torch.uint8, device=device)
        # A row's scale is their product, which can be too small to divide by.
        self.peaks, self.steps = (torch.empty((rows, 1), dtype=torch.float32, device=device) for _ in range(2))

    def _rotated(self, rows: slice) -> torch.Tensor:
        """Sets these rows' scales, and gives their values in those units: each row reaches 127."""
        values = self.weight[rows].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        self.peaks[rows] = _nonzero(block_peaks(values.abs()))[:, None]
        values = rotate(values.div_(self.peaks[rows]), self.rotation)
        self.steps[rows] = block_peaks(values.abs()).clamp_(min=1 / _TOP)[:, None] / _TOP  # Only zeros reach the floor.
        return values.div_(self.steps[rows])

    def round_to_nearest(self) -> None:
        for rows in row_chunks(self.weight):
            values = self._rotated(rows)
            if self.levels is None:
                self.codes[rows] = values.round_()
                continue
            groups = values.view(-1, GROUP)
            scales = self.levels.choose_scales(groups, self.search)
            nearest, rounded = self.levels.look_up(groups, scales)
            self.codes[rows], self.scales[rows] = (
                _pack(nearest.view_as(values), self.bits),
                scales.view(len(values), -1),
            )
            self.steps[rows] *= _gain(values, rounded.view_as(values))[:, None]

    def round_stochastically(self, generator: torch.Generator) -> None:
        for rows in row_chunks(self.weight):
            values = self._rotated(rows)
            noise = torch.rand(values.shape, generator=generator, device=generator.device).to(values.device)
            if self.levels is None:
                self.codes[rows] = values.add_(noise).floor_().clamp_(-_TOP, _TOP)
                continue
            groups = values.view(-1, GROUP)
            scales = self.levels.choose_scales(groups, search=False)  # A value that is clipped would lose its change.
            chosen = self.levels.dither(groups, scales, noise.view_as(groups))
            self.codes[rows], self.scales[rows] = _pack(chosen.view_as(values), self.bits), scales.view(len(values), -1)

    def _rotated_columns(self, columns: torch.Tensor) -> torch.Tensor:
        values = self.weight.index_select(1, columns).float().div_(self.peaks)
        return rotate(values, self.rotation).div_(self.steps).T.contiguous()

    def round_with_feedback(self, importance: torch.Tensor, directions: torch.Tensor) -> None:
        for rows in row_chunks(self.weight):
            self._rotated(rows)
        width, device = self.weight.shape[1], self.weight.device
        batches = plan_batches(
            importance, directions, width, self.rotation, device, partial(rotate, size=self.rotation)
        )
        grid = _IntegerGrid(self.levels, self.search, self.scales)
        integers = round_with_feedback(self._rotated_columns, batches, grid, len(self.weight))
        for rows in row_chunks(self.weight, 1 << 20):
            values = integers[:, rows].T.contiguous().float()
            if self.levels is None:
                self.codes[rows] = values
            else:
                chosen, _ = self.levels.look_up(values.view(-1, GROUP), self.scales[rows].view(-1).int())
                self.codes[rows] = _pack(chosen.view_as(values), self.bits)

    def result(self) -> RotatedWeight:
        row_scale = (self.peaks * self.steps).view(-1)
        codebook = None if self.codebook is None else torch.tensor(self.codebook, device=self.codes.device)
        return RotatedWeight(self.codes, row_scale, None if self.levels is None else self.scales, codebook)


@torch.no_grad()
def quantize_rotated(
    weight: torch.Tensor,
    bits: int,
    rotation: int,
    *,
    search: bool = True,
    importance: torch.Tensor | None = None,
    directions: torch.Tensor | None = None,
    seed: int = 0,
) -> RotatedWeight:
    """Quantizes a finite float weight [rows, columns] to 4, 6 or 8 bits, on its own device.

    `rotation` is a power of 4 that divides the columns. `search`, `importance` and `directions` are as for `quantize`,
    but `importance` alone already brings error feedback: the rotation mixes strong channels with weak ones. A `seed`
    other than 0 instead rounds stochastically, so that a small change to weights that were on this grid survives.
    """
    quantizer = _Quantizer(weight, bits, rotation, search)
    if seed:
        quantizer.round_stochastically(torch.Generator(weight.device if weight.is_cuda else "cpu").manual_seed(seed))
    elif importance is not None and importance.any():
        quantizer.round_with_feedback(
            importance, torch.zeros_like(importance)[None] if directions is None else directions
        )
    else:
        quantizer.round_to_nearest()
    return quantizer.result()
