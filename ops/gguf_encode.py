"""Puts floats into GGUF's blocks: for a patch that is merged into a layer, and for the kernels' checks.

Scales come from each group's extremes, with no search, so `convert` offers none of these types.
"""

from __future__ import annotations

import torch

from .gguf_blocks import as_blocks, decode_blocks, read_grid
from .gguf_types import SIX_BITS, Bits, GgufType

_VALUES_AT_ONCE = 1 << 20
_TINY = 1e-30
_DEAD_ZONE = 1e-3  # Of a step. A value this near a level is on it, and is never rounded to another.


def _write_field(blocks: torch.Tensor, bits: Bits, numbers: torch.Tensor) -> None:
    """`numbers` are int32 [blocks, count]. Their bits above the field's width are ignored."""
    if bits == SIX_BITS:
        firsts, others = numbers.unflatten(1, (2, 2, 4)).unbind(2)
        _write_field(blocks, Bits(bits.start, 8), (firsts | (others >> 4) << 6).flatten(1))
        _write_field(blocks, Bits(bits.start + 8, 4, 4), others.flatten(1))
        return
    shifts = torch.arange(0, 8, bits.width, dtype=torch.int32, device=blocks.device)
    runs = (numbers & (1 << bits.width) - 1).unflatten(1, (-1, len(shifts), bits.run))
    data = (runs << shifts[:, None]).sum(2, dtype=torch.int32).flatten(1)
    blocks[:, bits.start : bits.start + data.shape[1]] = data


def _write_numbers(blocks: torch.Tensor, fields: tuple[Bits, ...], numbers: torch.Tensor) -> None:
    for bits in fields:
        _write_field(blocks, bits, numbers)
        numbers = numbers >> bits.width


def _integer_range(fields: tuple[Bits, ...], zero: int) -> range:
    width = sum(bits.width for bits in fields)
    return range(-128, 128) if width == 8 else range(-zero, (1 << width) - zero)


def _levels(kind: GgufType) -> list[int]:
    return sorted(set(kind.levels or _integer_range(kind.codes, kind.zero)))


def _write_factor(blocks: torch.Tensor, kind: GgufType, needed: torch.Tensor, place: int) -> torch.Tensor:
    """Writes the float16 at `place`. Times the multipliers that come back, it reaches `needed` [blocks, groups]."""
    most = _integer_range(kind.multipliers, kind.multiplier_zero)[-1] if kind.multipliers else 1
    wanted = needed.amax(1, keepdim=True) / most
    half = wanted.half()
    bits = half.view(torch.int16) + (half.abs() < wanted.abs())  # Away from zero.
    start = kind.scale_start + 2 * place
    blocks[:, start : start + 2] = bits.view(torch.uint8)
    return (needed / bits.view(torch.float16).float().clamp_min(_TINY)).ceil().clamp(0, most).int()


def _write_byte_scales(blocks: torch.Tensor, kind: GgufType, steps: torch.Tensor) -> None:
    if kind.scale_type == "e8m0":
        codes = ((steps.view(torch.int32) + 0x7FFFFF >> 23) + 1).clamp_max(254)
    else:
        codes = ((steps / 128).half().view(torch.int16) + 127 >> 7).clamp(1, 126)
    blocks[:, kind.scale_start : kind.scale_start + kind.groups] = codes


def _fit_grids(values: torch.Tensor, kind: GgufType) -> torch.Tensor:
    """Blocks whose grids cover `values` [blocks, groups, group]. Their codes are still to be written."""
    blocks, levels = values.new_zeros((len(values), kind.nbytes), dtype=torch.uint8), _levels(kind)
    lowest, highest = values.amin(2), values.amax(2)
    offset_multipliers = []
    if kind.has_offset:
        lowest = lowest.clamp_max(0)
        offset_multipliers.append(_write_factor(blocks, kind, -lowest if kind.multipliers else lowest, 1))
        if kind.multipliers:
            start = kind.scale_start + 2
            lowest = -blocks[:, start : start + 2].view(torch.float16).float() * offset_multipliers[0]
        steps = (highest - lowest) / levels[-1]
    else:
        steps = torch.maximum(highest / levels[-1], lowest / levels[0]).abs()
    if kind.scale_type != "f16":
        _write_byte_scales(blocks, kind, steps)
        return blocks
    multipliers = _write_factor(blocks, kind, steps, 0) + kind.multiplier_zero
    _write_numbers(blocks, kind.multipliers, torch.cat([multipliers, *offset_multipliers], 1))
    return blocks


def _in_steps(values: torch.Tensor, blocks: torch.Tensor, kind: GgufType) -> torch.Tensor:
    """The level that each value would need. It is infinite where a step of zero cannot reach it."""
    steps, offsets = read_grid(blocks, kind, values.new_ones(1))
    return ((values if offsets is None else values - offsets) / steps).nan_to_num_(0, torch.inf, -torch.inf)


def _write_codes(blocks: torch.Tensor, kind: GgufType, values: torch.Tensor, generator: torch.Generator | None) -> None:
    levels = _levels(kind)
    wanted = _in_steps(values, blocks, kind).flatten(1).clamp_(levels[0], levels[-1])
    chance: torch.Tensor | float = 0.5
    if generator is not None:
        chance = torch.rand(wanted.shape, generator=generator, device=generator.device).to(wanted.device)
        chance = chance.clamp_(_DEAD_ZONE, 1 - _DEAD_ZONE)
    if kind.levels:
        table = wanted.new_tensor(levels)
        below = torch.bucketize(wanted, table[1:-1])
        chosen = below + (wanted - table[below] > chance * table.diff()[below])
        codes = chosen.new_tensor([kind.levels.index(level) for level in levels])[chosen].int()
    else:
        codes = (wanted + chance).floor_().int() + kind.zero
    _write_numbers(blocks, kind.codes, codes)


def _refit_outgrown(blocks: torch.Tensor, kind: GgufType, values: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """The same grids, but for blocks that overflow theirs by over half a step, or have halved."""
    levels = _levels(kind)
    slack = (levels[-1] - levels[0]) / (len(levels) - 1) / 2
    wanted = _in_steps(values, blocks, kind).flatten(1)
    overflows = (wanted.amin(1) < levels[0] - slack) | (wanted.amax(1) > levels[-1] + slack)
    has_halved = values.abs().amax((1, 2)) < old.abs().amax((1, 2)) / 2
    return torch.where((overflows | has_halved)[:, None], _fit_grids(values, kind), blocks)


def encode_blocks(
    weight: torch.Tensor, kind: GgufType, like: torch.Tensor | None = None, generator: torch.Generator | None = None
) -> torch.Tensor:
    """The `qdata` of a finite float weight [rows, columns].

    like: the `qdata` that it had before a change. Its grids are kept where they still serve.
    generator: rounds stochastically, so that a small change survives on average.
    """
    parts, step = [], max(1, _VALUES_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), step):
        new = weight[start : start + step].reshape(-1, kind.groups, kind.group)
        values = new.float()
        if like is None:
            blocks = _fit_grids(values, kind)
        else:
            blocks = as_blocks(like[start : start + step], kind)
            old = decode_blocks(blocks, kind, values.new_ones(1), values.new_empty(values.shape))
            # The caller saw the old value through its own dtype, or through a bfloat16 model's. That is not a change.
            values = torch.where((new == old.to(new.dtype)) | (new == old.bfloat16().to(new.dtype)), old, values)
            blocks = _refit_outgrown(blocks, kind, values, old)
        _write_codes(blocks, kind, values, generator)
        parts.append(blocks)
    return torch.cat(parts).view(len(weight), -1)
