"""Triton kernels that quantize a GEMM's input and scale its output.

Row offsets have 64 bits, since a video batch passes 2^31 elements. No kernel is specialized on the token count, so a
new one compiles nothing.
"""

import triton
import triton.language as tl

from .triton_codes import bits_of, decode, encode_e2m1, encode_e4m3, exponent_above, float_of, swizzled_offsets


@triton.jit(do_not_specialize=["tokens", "code_rows"])
def quantize_fp8(
    codes: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    code_rows: tl.tensor,
    code_columns: tl.tensor,
    PER_TOKEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `scale` if `PER_TOKEN`, and reads its one entry if not. A row's second reading comes from the cache."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    if PER_TOKEN:
        peaks = tl.full((ROWS, COLUMNS), 47 << 23, tl.int32)  # SMALLEST_INPUT_PEAK
        for step in range(tl.cdiv(inputs, COLUMNS)):
            columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            values = tl.load(x + rows * inputs + columns, (rows < tokens) & (columns < inputs), 0.0)
            peaks = tl.maximum(peaks, bits_of(values.to(tl.float32)))
        divisor = float_of(tl.max(peaks, 1))[:, None] * (1 / 448.0)
        tl.store(scale + rows, divisor, rows < tokens)
    else:
        divisor = tl.load(scale)
    inverse = 1.0 / divisor
    for step in range(tl.cdiv(code_columns, COLUMNS)):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + rows * inputs + columns, (rows < tokens) & (columns < inputs), 0.0)
        inside = (rows < code_rows) & (columns < code_columns)
        tl.store(codes + rows * code_columns + columns, encode_e4m3(values.to(tl.float32) * inverse), inside)


@triton.jit(do_not_specialize=["tokens", "code_rows", "width", "scale_stride"])
def quantize_groups(
    codes: tl.tensor,
    block_scale: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    code_rows: tl.tensor,
    row_bytes: tl.tensor,
    width: tl.tensor,
    scale_stride: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """MXFP8 of `x * scale` for groups of 32, NVFP4 of `x / scale` for groups of 16.

    The launch covers all of `block_scale`, whose padding cuBLAS reads and wants to be zero.
    """
    tiles = tl.cdiv(width * GROUP, COLUMNS)  # Neighbouring programs read neighbouring memory.
    rows = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tile = tl.program_id(0) % tiles
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + rows * inputs + columns, (rows < tokens) & (columns < inputs), 0.0).to(tl.float32)
    grouped = tl.reshape(values, (ROWS, COLUMNS // GROUP, GROUP))
    peaks = float_of(tl.max(bits_of(grouped), 2))
    outer = tl.load(scale + rows * scale_stride, rows < tokens, 1.0)

    if GROUP == 32:
        exponents = exponent_above(float_of(tl.maximum(bits_of(peaks * outer), 47 << 23)) * (1 / 448.0))
        scales = exponents.to(tl.uint8)
        factors = float_of((254 - exponents) << 23) * outer
        packed = encode_e4m3(tl.reshape(grouped * factors[:, :, None], (ROWS, COLUMNS)))
        places = columns
    else:
        scales = encode_e4m3(peaks * (1.0 / (outer * 6.0)))
        steps = decode(scales, "e4m3") * outer
        factors = tl.where(steps > 0, 1.0 / tl.maximum(steps, 1e-37), 0.0)
        even, odd = tl.split(tl.reshape(encode_e2m1(grouped * factors[:, :, None]), (ROWS, COLUMNS // 2, 2)))
        packed = (even << 4 | odd).to(tl.uint8)
        places = tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
    tl.store(codes + rows * row_bytes + places, packed, (rows < code_rows) & (places < row_bytes))

    groups = tile * (COLUMNS // GROUP) + tl.arange(0, COLUMNS // GROUP)[None, :]
    scales = tl.where((rows < tokens) & (groups * GROUP < inputs), scales, 0).to(tl.uint8)
    tl.store(block_scale + swizzled_offsets(rows, groups, width), scales, groups < width)


@triton.jit(do_not_specialize=["tokens", "row_stride"])
def rescale(
    result: tl.tensor,
    y: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    row_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`result` may be `y`'s memory: each element is read before it is written, and by no other program."""
    tiles = tl.cdiv(outputs, COLUMNS)
    rows = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % tiles) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < outputs)
    values = tl.load(y + rows * outputs + columns, inside, 0.0).to(tl.float32)
    values *= tl.load(row_scales + rows * row_stride, rows < tokens, 0.0)
    values *= tl.load(column_scales + columns, columns < outputs, 0.0)
    values += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)
    tl.store(result + rows * outputs + columns, values.to(result.dtype.element_ty), inside)
