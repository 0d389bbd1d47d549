"""GGUF's quantized types. A row of a weight is whole blocks, and each block holds its own scales.

    value = scale * multiplier * level(code) + offset

A new type is a row here and a branch in `kernels/triton_gguf.py`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple


class Bits(NamedTuple):
    """Where a block keeps `width` bits of each of some numbers. Eight bits are a signed byte.

    `run` numbers take the lowest bits of `run` bytes, the next `run` the bits above, and so on until those are full.
    """

    start: int
    width: int
    run: int = 1


@dataclass(frozen=True)
class GgufType:
    name: str
    values: int  # In a block.
    nbytes: int
    codes: tuple[Bits, ...]  # The lowest bits first.
    zero: int = 0  # level(code) is code - zero,
    levels: tuple[int, ...] = ()  # or else this table's entry.
    scale_start: int = 0
    scale_type: str = "f16"  # Or "e8m0" or "e4m3": a byte for each group, worth half since `levels` are doubled.
    group: int = 32  # Values that share a multiplier and an offset.
    multipliers: tuple[Bits, ...] = ()  # With none, it is 1.
    multiplier_zero: int = 0
    # A second float16 follows the scale. It is the offset, or gives its negative with a second set of multipliers.
    has_offset: bool = False

    @property
    def groups(self) -> int:
        return self.values // self.group


# Q4_K's and Q5_K's sixteen multipliers, which are too irregular for `Bits`. See `gguf_blocks.py`.
SIX_BITS = Bits(4, 6)

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_by_16 = partial(GgufType, group=16)
_with_offset = partial(GgufType, has_offset=True)

GGUF_TYPES = (
    GgufType("Q8_0", 32, 34, (Bits(2, 8),)),
    GgufType("Q5_0", 32, 22, (Bits(6, 4, 16), Bits(2, 1)), zero=16),
    GgufType("Q4_0", 32, 18, (Bits(2, 4, 16),), zero=8),
    _with_offset("Q5_1", 32, 24, (Bits(8, 4, 16), Bits(4, 1))),
    _with_offset("Q4_1", 32, 20, (Bits(4, 4, 16),)),
    _by_16("Q6_K", 256, 210, (Bits(0, 4, 64), Bits(128, 2, 32)), zero=32, scale_start=208, multipliers=(Bits(192, 8),)),
    _with_offset("Q5_K", 256, 176, (Bits(48, 4, 32), Bits(16, 1, 32)), multipliers=(SIX_BITS,)),
    _with_offset("Q4_K", 256, 144, (Bits(16, 4, 32),), multipliers=(SIX_BITS,)),
    _by_16(
        "Q3_K",
        256,
        110,
        (Bits(32, 2, 32), Bits(0, 1, 32)),
        zero=4,
        scale_start=108,
        multipliers=(Bits(96, 4, 8), Bits(104, 2, 4)),
        multiplier_zero=32,
    ),
    _by_16("Q2_K", 256, 84, (Bits(16, 2, 32),), scale_start=80, multipliers=(Bits(0, 4, 16),), has_offset=True),
    GgufType("IQ4_NL", 32, 18, (Bits(2, 4, 16),), levels=_IQ4),
    GgufType(
        "IQ4_XS", 256, 136, (Bits(8, 4, 16),), levels=_IQ4, multipliers=(Bits(4, 4), Bits(2, 2)), multiplier_zero=32
    ),
    GgufType("MXFP4", 32, 17, (Bits(1, 4, 16),), levels=_E2M1, scale_type="e8m0"),
    _by_16("NVFP4", 64, 36, (Bits(4, 4, 8),), levels=_E2M1, scale_type="e4m3"),
)
