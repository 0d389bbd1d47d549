"""From float32 to codes, with no FP8 dtype, which some devices lack."""

import torch

from ..formats import CODE_MAX, CODE_TYPES
from .blocks import SMALLEST_SCALE

_FLOAT32_EXPONENT = 0x7F800000
_HALF_MANTISSA_BITS = 10


def power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)


def power_of_two_above(values: torch.Tensor) -> torch.Tensor:
    """The least power of two that is normal, and at least each positive value."""
    return power_of_two_below((values.view(torch.int32) - 1).view(torch.float32)).mul_(2).clamp_(min=SMALLEST_SCALE)


def grid_step(values: torch.Tensor, codes: str) -> torch.Tensor:
    """The distance between the two codes around each value."""
    traits = CODE_TYPES[codes]
    return power_of_two_below(values).clamp_(min=2.0**traits.min_exponent).mul_(2.0**-traits.mantissa_bits)


def round_(values: torch.Tensor, codes: str, generator: torch.Generator | None = None) -> torch.Tensor:
    """Rounds in place to values that `codes` has: to nearest even, or with a generator, stochastically."""
    step = grid_step(values.clamp_(-CODE_MAX[codes], CODE_MAX[codes]), codes)
    values.div_(step)
    if generator is None:
        return values.round_().mul_(step)
    # Not floor(value + noise): that sum can round up, and so move a value that is already on the grid.
    below = values.floor()
    noise = torch.rand(values.shape, generator=generator, device=generator.device, dtype=torch.float32)
    return torch.mul(below + (noise.to(values.device) < values - below), step, out=values)


def _half_bits(values: torch.Tensor, codes: str) -> torch.Tensor:
    """Once its subnormals line up with float16's, a minifloat is float16 with some bits left out."""
    return values.mul_(1 / CODE_TYPES[codes].half_gain).half().view(torch.int16)


def encode_(values: torch.Tensor, codes: str) -> torch.Tensor:
    """The bytes of values that `round_` gave, which it overwrites."""
    bits = _half_bits(values, codes)
    if CODE_TYPES[codes].per_byte == 2:
        return _nibbles(bits.view(torch.int32))
    magnitude = (bits >> (_HALF_MANTISSA_BITS - CODE_TYPES[codes].mantissa_bits)).bitwise_and_(0x7F)
    return magnitude.bitwise_or_((bits >> 8).bitwise_and_(0x80)).to(torch.uint8)


def encode_nearest_e2m1_(values: torch.Tensor) -> torch.Tensor:
    """`round_` and `encode_` in half the time. Ties, and values within float16's precision of one, round outward."""
    pairs = _half_bits(values.clamp_(-CODE_MAX["e2m1"], CODE_MAX["e2m1"]), "e2m1").view(torch.int32)
    return _nibbles(pairs.add_(0x01000100))


def _nibbles(pairs: torch.Tensor) -> torch.Tensor:
    """One byte from each two float16s, the first in the high nibble."""
    both = (pairs >> 9).bitwise_and_(0x00070007).bitwise_or_((pairs >> 12).bitwise_and_(0x00080008))
    return (both << 4).bitwise_or_(both >> 16).to(torch.uint8)
