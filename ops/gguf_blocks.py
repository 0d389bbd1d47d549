"""Decodes GGUF's blocks with torch, on any device.

Each product of a scale, a multiplier and a level fits in a float32, so every order of evaluation gives the same
values, with fused multiply-adds or without. Nothing is uploaded, which keeps a call legal in a CUDA graph.
"""

from __future__ import annotations

import struct

import torch

from .gguf_types import SIX_BITS, Bits, GgufType


def as_blocks(qdata: torch.Tensor, kind: GgufType) -> torch.Tensor:
    """[blocks, bytes], at an address where its float16 scales can be read."""
    blocks = qdata.reshape(-1, kind.nbytes)
    return blocks.clone() if blocks.storage_offset() % 2 else blocks


def _read_six_bits(blocks: torch.Tensor) -> torch.Tensor:
    """Two sets of eight numbers. The first four of a set have the low six bits of four bytes.

    The other four have the top two bits of those bytes, above a nibble from the field's last four bytes.
    """
    start = SIX_BITS.start
    firsts = blocks[:, start : start + 8].unflatten(1, (2, 4))
    nibbles = _read_field(blocks, Bits(start + 8, 4, 4), 8).unflatten(1, (2, 4))
    numbers = blocks.new_empty((len(blocks), 2, 2, 4))
    torch.bitwise_and(firsts, 63, out=numbers[:, :, 0])
    torch.add(nibbles, firsts >> 6, alpha=16, out=numbers[:, :, 1])
    return numbers.flatten(1)


def _read_field(blocks: torch.Tensor, bits: Bits, count: int) -> torch.Tensor:
    if bits == SIX_BITS:
        return _read_six_bits(blocks)
    data = blocks[:, bits.start : bits.start + count * bits.width // 8]
    if bits.width == 8:
        return data.view(torch.int8)
    runs = data.unflatten(1, (-1, 1, bits.run))
    if bits.width == 4:  # Each needs a mask or a shift, and not both. It halves the traffic of the commonest case.
        numbers = blocks.new_empty((len(blocks), runs.shape[1], 2, bits.run))
        torch.bitwise_and(runs, 15, out=numbers[:, :, :1])
        torch.bitwise_right_shift(runs, 4, out=numbers[:, :, 1:])
        return numbers.flatten(1)
    shifts = torch.arange(0, 8, bits.width, dtype=torch.uint8, device=blocks.device)
    return (runs >> shifts[:, None]).bitwise_and_((1 << bits.width) - 1).flatten(1)


def _read_numbers(blocks: torch.Tensor, fields: tuple[Bits, ...], count: int) -> torch.Tensor:
    """[blocks, count], a byte each."""
    numbers = _read_field(blocks, fields[0], count)
    for high in fields[1:]:
        numbers.add_(_read_field(blocks, high, count), alpha=1 << fields[0].width)
    return numbers


def _read_scales(blocks: torch.Tensor, kind: GgufType) -> torch.Tensor:
    """[blocks, 1, or 2 with an offset, 1 or groups], in a float dtype."""
    start = kind.scale_start
    if kind.scale_type == "f16":
        return blocks[:, start : start + (4 if kind.has_offset else 2)].view(torch.float16).unsqueeze(2)
    codes = blocks[:, None, start : start + kind.groups]
    if kind.scale_type == "e8m0":  # 2^(code - 128), whose two smallest values are subnormal.
        codes = codes.int()
        return torch.where(codes < 2, (codes + 1) << 21, (codes - 1) << 23).view(torch.float32)
    halves = ((codes & 127).short() << 7).view(torch.float16)
    return halves.mul_(128).masked_fill_(codes == 127, 0)


def read_grid(blocks: torch.Tensor, kind: GgufType, gain: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each group's step and offset, times `gain`: value = step * level + offset. Float32 [blocks, groups, 1]."""
    factors = _read_scales(blocks, kind) * gain.reshape(1, 1, 1)
    if kind.multipliers:
        multipliers = _read_numbers(blocks, kind.multipliers, factors.shape[1] * kind.groups)
        if kind.multiplier_zero:
            multipliers = multipliers.view(torch.int8).sub_(kind.multiplier_zero)
        factors = factors * multipliers.unflatten(1, (-1, kind.groups))
    steps = factors[:, 0, :, None]
    if not kind.has_offset:
        return steps, None
    offsets = factors[:, 1, :, None]
    return steps, offsets.neg_() if kind.multipliers else offsets


def _look_up(levels: tuple[int, ...], codes: torch.Tensor) -> torch.Tensor:
    table = codes.new_empty(len(levels), dtype=torch.int8)
    for word, value in zip(table.view(torch.int64), struct.unpack("<2q", struct.pack("16b", *levels)), strict=True):
        word.fill_(value)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def decode_blocks(qdata: torch.Tensor, kind: GgufType, gain: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Fills the contiguous `result` [rows, columns] from `qdata` [rows, bytes], times `gain`, a float32 power of two.

    Values are computed in float32 and rounded once.
    """
    blocks = as_blocks(qdata, kind)
    steps, offsets = read_grid(blocks, kind, gain)
    codes = _read_numbers(blocks, kind.codes, kind.values)
    if kind.levels:
        codes = _look_up(kind.levels, codes)
    if kind.zero:  # Cheaper than a pass over the codes.
        offsets = steps * -kind.zero
    codes = codes.unflatten(1, (kind.groups, kind.group))
    target = result.view(codes.shape)
    if result.dtype == torch.float32:  # Ops on one dtype, which a CPU vectorises and every device has.
        target.copy_(codes).mul_(steps)
        if offsets is not None:
            target.add_(offsets)
    elif offsets is None:
        torch.mul(codes, steps, out=target)
    else:
        torch.addcmul(offsets, codes, steps, out=target)
    return result
