"""The small floats that weights and their block scales are stored in."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class CodeType:
    name: str
    bits: int
    mantissa_bits: int
    min_exponent: int  # Of the smallest normal value.
    largest: float
    lowest_nan: int | None = None  # The first code, without its sign, that is not finite.
    dtype: torch.dtype | None = None  # Torch's, if every version that we support has one.

    @property
    def per_byte(self) -> int:
        """Where a byte holds several codes, the first column has its highest bits."""
        return 8 // self.bits

    @property
    def magnitude_mask(self) -> int:
        """The bits of a byte that are no code's sign."""
        one_code = (1 << self.bits - 1) - 1
        return sum(one_code << self.bits * place for place in range(self.per_byte))

    @property
    def half_gain(self) -> float:
        """A code whose fields are moved into a float16 is too small by this factor: the exponent biases differ."""
        return 2.0 ** (self.min_exponent + 14)


CODE_TYPES = {
    codes.name: codes
    for codes in (
        CodeType("e4m3", 8, 3, -6, largest=448.0, lowest_nan=0x7F, dtype=torch.float8_e4m3fn),
        CodeType("e5m2", 8, 2, -14, largest=57344.0, lowest_nan=0x7C, dtype=torch.float8_e5m2),
        CodeType("e2m1", 4, 1, 0, largest=6.0),
        CodeType("e8m0", 8, 0, -127, largest=2.0**127, lowest_nan=0xFF),  # A bare exponent, for scales only.
    )
}
FP8_DTYPES = {name: codes.dtype for name, codes in CODE_TYPES.items() if codes.dtype is not None}
CODE_MAX = {name: codes.largest for name, codes in CODE_TYPES.items()}
