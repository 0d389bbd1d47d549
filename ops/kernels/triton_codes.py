"""FP8 and FP4 codes in Triton, by integer arithmetic.

Triton has no e4m3 type below sm_89, and its interpreter rounds FP8 wrongly. These compile for every target, and what
the tests interpret is what a GPU runs.
"""

import triton
import triton.language as tl


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    """A float32's magnitude as an integer. These sort as the floats do, with NaN on top, so a maximum keeps it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def exponent_above(values: tl.tensor) -> tl.tensor:
    """The biased exponent of the next power of two."""
    return (tl.minimum(bits_of(values), 253 << 23) + 0x7FFFFF) >> 23


@triton.jit
def round_to_tf32(values: tl.tensor) -> tl.tensor:
    """Tensor cores would truncate, which shrinks every value. The minimum keeps a GPU's NaN from wrapping to zero."""
    return float_of((tl.minimum(values.to(tl.int32, bitcast=True), 0x7FC00000) + 0x1000) & -0x2000)


@triton.jit
def half_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode(codes: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """Moves a code's fields into a float16, subnormals included, and makes up for the other exponent bias."""
    bits = codes.to(tl.int32)
    if CODES == "e4m3":
        half = tl.where((bits & 0x7F) == 0x7F, 0x7E00, (bits & 0x7F) << 7 | (bits & 0x80) << 8)
        values = half_of(half) * 256.0
    elif CODES == "e5m2":
        values = half_of(bits << 8)
    elif CODES == "e2m1":
        values = half_of((bits & 7) << 9 | (bits & 8) << 12) * 16384.0
    elif CODES == "int8":
        values = ((bits ^ 0x80) - 0x80).to(tl.float32)
    else:
        # e8m0. The same mantissa bit makes its smallest value, which is subnormal, and its NaN.
        values = float_of(bits << 23 | tl.where((bits == 0) | (bits == 255), 1 << 22, 0))
    return values


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    """Rounds to nearest even and saturates. NaN stays NaN."""
    magnitude = bits_of(values)
    bits = tl.minimum(magnitude, 0x43E00000)  # 448
    normal = (bits + (0x7FFFF - (120 << 23)) + ((bits >> 20) & 1)) >> 20
    # Next to 2^14, float32 steps by 2^-9 as e4m3's subnormals do, so the adder rounds for us.
    subnormal = (float_of(bits) + 16384.0).to(tl.int32, bitcast=True) & 15
    codes = tl.where(magnitude > 0x7F800000, 0x7F, tl.where(bits < (121 << 23), subnormal, normal))
    return (codes | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def encode_e2m1(values: tl.tensor) -> tl.tensor:
    """As `encode_e4m3`, into the low four bits of an int32. There is no code for NaN."""
    bits = tl.minimum(bits_of(values), 0x40C00000)  # 6
    normal = (bits + (0x1FFFFF - (126 << 23)) + ((bits >> 22) & 1)) >> 22
    subnormal = (float_of(bits) + 4194304.0).to(tl.int32, bitcast=True) & 3
    return tl.where(bits < (127 << 23), subnormal, normal) | ((values.to(tl.int32, bitcast=True) >> 28) & 8)


@triton.jit
def swizzled_offsets(rows: tl.tensor, groups: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Where a block scale lies in a swizzled grid of `width` columns. See `swizzle.py`."""
    return (rows >> 7) * (width * 128) + (rows & 31) * 16 + ((rows >> 5) & 3) * 4 + (groups >> 2) * 512 + (groups & 3)
