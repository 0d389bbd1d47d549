"""Triton kernels that read a packed weight: the dequantizer and the expansion to per-channel FP8."""

import triton
import triton.language as tl

from .triton_codes import bits_of, decode, encode_e4m3, exponent_above, float_of, swizzled_offsets


@triton.jit
def _unscaled(
    qdata: tl.tensor,
    block_scale: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    row_bytes: tl.tensor,
    width: tl.tensor,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A tile of codes times their block scales, in float32. `rows` are int64 and within the weight."""
    if CODES == "e2m1":
        places = start // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        pairs = tl.load(qdata + rows * row_bytes + places, places < row_bytes, 0).to(tl.int32)
        codes = tl.reshape(tl.join(pairs >> 4, pairs & 15), (ROWS, COLUMNS))
    else:
        places = start + tl.arange(0, COLUMNS)[None, :]
        codes = tl.load(qdata + rows * row_bytes + places, places < row_bytes, 0)
    values = decode(codes, CODES)
    if GROUP > 0:
        groups = start // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :]
        stored = groups * (8 if CODES == "e2m1" else GROUP) < row_bytes  # Producers leave anything in the padding.
        scales = tl.load(block_scale + swizzled_offsets(rows, groups, width), stored, 0)
        factors = decode(scales, "e4m3" if CODES == "e2m1" else "e8m0")
        values = tl.reshape(tl.reshape(values, (ROWS, COLUMNS // GROUP, GROUP)) * factors[:, :, None], (ROWS, COLUMNS))
    return values


@triton.jit
def _scaled(
    values: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`scales` points at each row's first scale. `BLOCK` columns share one; 0 means all."""
    if BLOCK == 0:
        result = values * tl.load(scales)
    else:
        RUN: tl.constexpr = 16 if BLOCK % 16 == 0 else 1  # One load serves a run of columns.
        firsts = start + tl.arange(0, COLUMNS // RUN)[None, :] * RUN
        factors = tl.load(scales + firsts // BLOCK, firsts < inputs, 0.0)
        result = tl.reshape(tl.reshape(values, (ROWS, COLUMNS // RUN, RUN)) * factors[:, :, None], (ROWS, COLUMNS))
    return result


@triton.jit(do_not_specialize=["outputs", "width", "block_rows", "blocks"])
def dequantize(
    result: tl.tensor,
    qdata: tl.tensor,
    block_scale: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    row_bytes: tl.tensor,
    width: tl.tensor,
    block_rows: tl.tensor,
    blocks: tl.tensor,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(inputs, COLUMNS)
    places = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    narrow_rows = tl.minimum(places, outputs - 1)
    rows = narrow_rows.to(tl.int64)
    scales = scale + (narrow_rows // block_rows).to(tl.int64) * blocks
    start = tl.program_id(0) % tiles * COLUMNS
    values = _unscaled(qdata, block_scale, rows, start, row_bytes, width, CODES, GROUP, ROWS, COLUMNS)
    values = _scaled(values, scales, start, inputs, BLOCK, ROWS, COLUMNS)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    inside = (places < outputs) & (columns < inputs)
    tl.store(result + rows * inputs + columns, values.to(result.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["outputs", "width", "block_rows", "blocks"])
def expand(
    result: tl.tensor,
    row_scales: tl.tensor,
    qdata: tl.tensor,
    block_scale: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    row_bytes: tl.tensor,
    width: tl.tensor,
    block_rows: tl.tensor,
    blocks: tl.tensor,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each row is shifted by a power of two, which leaves MXFP8's codes as they are.

    NVFP4 is also divided by 6, so that each block's largest code becomes its own e4m3 scale, without rounding.
    """
    UNIT: tl.constexpr = 6.0 if CODES == "e2m1" else 1.0
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    narrow_rows = tl.minimum(places, outputs - 1)
    rows = narrow_rows.to(tl.int64)
    scales = scale + (narrow_rows // block_rows).to(tl.int64) * blocks

    peaks = tl.full((ROWS, COLUMNS), 47 << 23, tl.int32)  # SMALLEST_INPUT_PEAK
    for step in range(tl.cdiv(inputs, COLUMNS)):
        values = _unscaled(qdata, block_scale, rows, step * COLUMNS, row_bytes, width, CODES, GROUP, ROWS, COLUMNS)
        if GROUP == 0:
            values = _scaled(values, scales, step * COLUMNS, inputs, BLOCK, ROWS, COLUMNS)
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        peaks = tl.maximum(peaks, tl.where(columns < inputs, bits_of(values), 0))
    exponent = exponent_above(float_of(tl.max(peaks, 1))[:, None] * (1 / (448.0 * UNIT)))
    row_scale = float_of(exponent << 23) * UNIT
    if GROUP > 0:
        row_scale *= tl.load(scales)
    tl.store(row_scales + rows, row_scale, places < outputs)

    inverse = float_of((254 - exponent) << 23) * (1 / UNIT)
    for step in range(tl.cdiv(inputs, COLUMNS)):
        values = _unscaled(qdata, block_scale, rows, step * COLUMNS, row_bytes, width, CODES, GROUP, ROWS, COLUMNS)
        if GROUP == 0:
            values = _scaled(values, scales, step * COLUMNS, inputs, BLOCK, ROWS, COLUMNS)
        columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = (places < outputs) & (columns < inputs)
        tl.store(result + rows * inputs + columns, encode_e4m3(values * inverse), inside)
