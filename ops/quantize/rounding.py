"""What the quantizers share: chunks of rows, scales, and rounding to minifloat codes.

Nothing here uses an FP8 dtype, which some devices lack.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F

from ..decode import decode
from ..formats import CODE_MAX, CODE_TYPES
from ..packed import PackedWeight

# A CPU is fastest while the temporaries fit its cache, and a GPU when there are few launches.
_ELEMENTS_AT_ONCE = {"cpu": 1 << 17}
_ELEMENTS_AT_ONCE_ON_A_GPU = 1 << 22

PEAK_OF_ZEROS = 1e-25  # Stands in for the peak of an all-zero block, so that no scale is zero.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # GPUs may take a subnormal one for zero.


class NotFiniteError(ValueError):
    def __init__(self) -> None:
        super().__init__("The weight holds NaN or infinite values, so it cannot be quantized.")


def row_chunks(weight: torch.Tensor, elements: int | None = None) -> Iterator[slice]:
    elements = elements or _ELEMENTS_AT_ONCE.get(weight.device.type, _ELEMENTS_AT_ONCE_ON_A_GPU)
    step = max(1, elements // weight.shape[1])
    return (slice(start, min(start + step, len(weight))) for start in range(0, len(weight), step))


def as_blocks(rows: torch.Tensor, width: int) -> torch.Tensor:
    """A float32 copy of shape [rows, blocks, width], the last block filled up with zeros."""
    values = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if short := -rows.shape[1] % width:
        values = F.pad(values, (0, short))
    return values.view(len(rows), -1, width)


def block_peaks(magnitudes: torch.Tensor) -> torch.Tensor:
    """The maximum along the last axis. Magnitudes sort as their bits do, and integers reduce faster."""
    return magnitudes.view(torch.int32).amax(-1).view(torch.float32)


def peak_of(weight: torch.Tensor) -> torch.Tensor:
    """The largest magnitude, as a float32 scalar. Refuses a weight that is not finite."""
    low, high = torch.aminmax(weight)
    peak = torch.maximum(-low, high).float()
    if not peak.isfinite():
        raise NotFiniteError
    return torch.where(peak > 0, peak, PEAK_OF_ZEROS)


def scale_for(peaks: torch.Tensor, largest: float) -> torch.Tensor:
    """The scales that bring these peaks to `largest`, or as near as a normal float can."""
    return (torch.where(peaks > 0, peaks, PEAK_OF_ZEROS) / largest).clamp_(min=SMALLEST_SCALE)


def fast_argmin(errors: torch.Tensor) -> torch.Tensor:
    """`argmin` over a last axis of 2^n non-negative floats, which it overwrites, and several times as fast on a CPU."""
    count = errors.shape[-1]
    places = torch.arange(count, dtype=torch.int32, device=errors.device)
    return errors.view(torch.int32).bitwise_and_(-count).bitwise_or_(places).amin(-1).bitwise_and_(count - 1)


_FLOAT32_EXPONENT = 0x7F800000
_HALF_MANTISSA_BITS = 10


def power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)


def power_of_two_above(values: torch.Tensor) -> torch.Tensor:
    """The least power of two that is normal, and at least each positive value."""
    return power_of_two_below((values.view(torch.int32) - 1).view(torch.float32)).mul_(2).clamp_(min=SMALLEST_SCALE)


def grid_step(values: torch.Tensor, codes: str) -> torch.Tensor:
    """The distance between the two codes around each value."""
    code_type = CODE_TYPES[codes]
    return power_of_two_below(values).clamp_(min=2.0**code_type.min_exponent).mul_(2.0**-code_type.mantissa_bits)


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
    if codes == "int8":
        return values.to(torch.int8).view(torch.uint8)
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


def clamp_overflow(packed: PackedWeight, peak: torch.Tensor, dtype: torch.dtype) -> PackedWeight:
    """Lowers each code whose value neither `dtype` nor bfloat16 could hold."""
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.bfloat16).max)
    if peak < largest / 4:
        return packed
    codes = packed.scheme.code_type
    rows, columns = packed.scheme.shape
    packed = replace(packed, qdata=packed.qdata.clone())
    for _ in range(1 << codes.bits - 1):
        too_large = decode(packed, torch.float32).abs() > largest
        if not too_large.any():
            break
        lower = torch.zeros(packed.padded_shape, dtype=torch.uint8, device=too_large.device)
        lower[:rows, :columns] = too_large
        if codes.name == "int8":
            lower *= packed.qdata.view(torch.int8).sign().view(torch.uint8)
        for place in range(codes.per_byte):
            packed.qdata -= lower[:, place :: codes.per_byte] << codes.bits * (codes.per_byte - 1 - place)
    return packed
