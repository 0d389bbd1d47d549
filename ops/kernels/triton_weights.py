"""Triton kernels that read a weight, and write it as floats, as per-channel FP8 or as INT8."""

import triton
import triton.language as tl

from .triton_codes import bits_of, decode, encode_e4m3, exponent_above, float_of, round_to_tf32, swizzled_offsets
from .triton_gguf import decode_gguf

_SMALLEST_PEAK = tl.constexpr(47 << 23)  # The bits of SMALLEST_INPUT_PEAK.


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
        values = decode(tl.reshape(tl.join(pairs >> 4, pairs & 15), (ROWS, COLUMNS)), CODES)
    elif (CODES == "e4m3" or CODES == "e5m2") or CODES == "int8":
        places = start + tl.arange(0, COLUMNS)[None, :]
        values = decode(tl.load(qdata + rows * row_bytes + places, places < row_bytes, 0), CODES)
    else:
        values = decode_gguf(qdata, rows, start, row_bytes, CODES, ROWS, COLUMNS)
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

    peaks = tl.full((ROWS, COLUMNS), _SMALLEST_PEAK, tl.int32)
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


@triton.jit
def _rotate(values: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """[ROWS, 256] times the Hadamard matrix, which is the Kronecker square of a 16x16 one.

    Tensor cores do it in half the instructions of sums across threads. TF32's error is 20 dB below INT8's.
    """
    differences = tl.arange(0, 16)[:, None] ^ tl.arange(0, 16)[None, :]
    matrix = tl.where((differences % 4 == 3) != (differences // 4 == 3), -1.0, 1.0)
    for _ in tl.static_range(2):
        values = tl.dot(tl.reshape(round_to_tf32(values), (ROWS * 16, 16)), matrix, input_precision="tf32")
        values = tl.reshape(tl.permute(tl.reshape(values, (ROWS, 16, 16)), (0, 2, 1)), (ROWS, 256))
    return values


@triton.jit
def _change(
    down: tl.tensor,
    up: tl.tensor,
    gains: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    rank: tl.tensor,
) -> tl.tensor:
    """A tile of `((down * gains) @ up).T`, in float32. The factors go in as bfloat16, which no gain can overflow."""
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    for step in range(tl.cdiv(rank, 32)):
        ranks = step * 32 + tl.arange(0, 32)
        left = tl.load(up + ranks[None, :] * outputs + rows, (ranks[None, :] < rank) & (rows < outputs), 0.0)
        left = left.to(tl.float32) * tl.load(gains + ranks, ranks < rank, 0.0)[None, :]
        right = tl.load(down + columns * rank + ranks[:, None], (ranks[:, None] < rank) & (columns < inputs), 0.0)
        total = tl.dot(left.to(tl.bfloat16), right.to(tl.float32).to(tl.bfloat16), total)
    return total


@triton.jit
def _round_to_int8(values: tl.tensor) -> tl.tensor:
    return tl.clamp(tl.floor(values + 0.5), -127.0, 127.0).to(tl.int8)


@triton.jit(do_not_specialize=["width", "block_rows", "blocks"])
def to_int8(
    result: tl.tensor,
    row_scales: tl.tensor,
    tile_peaks: tl.tensor,
    balance: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    gains: tl.tensor,
    rank: tl.tensor,
    result_rows: tl.tensor,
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
    MEASURE: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """int8(((weight + change) / balance) H), straight from the packed codes, a tile of 256 columns a program.

    A row's scale needs its peak, so it is launched twice. With `MEASURE` it only writes `tile_peaks`, int32
    [result_rows, TILES], where `TILES` is a power of two that holds a row's tiles.
    """
    tiles = tl.cdiv(inputs, 256)
    tile = tl.program_id(0) % tiles
    places = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tile * 256 + tl.arange(0, 256)[None, :]
    narrow_rows = tl.minimum(places, outputs - 1)
    scales = scale + (narrow_rows // block_rows).to(tl.int64) * blocks
    rows = narrow_rows.to(tl.int64)
    values = _unscaled(qdata, block_scale, rows, tile * 256, row_bytes, width, CODES, GROUP, ROWS, 256)
    values = _scaled(values, scales, tile * 256, inputs, BLOCK, ROWS, 256)
    if down is not None:
        values += _change(down, up, gains, places, columns, outputs, inputs, rank)
    factors = 1 / (16 * tl.load(balance + columns, columns < inputs, 1.0))  # 16 makes the rotation orthogonal.
    values = tl.where(columns < inputs, values * factors, 0.0)
    values = _rotate(values, ROWS)

    is_row = places < result_rows
    if MEASURE:
        tl.store(tile_peaks + places * TILES + tile, tl.max(bits_of(values), 1, keep_dims=True), is_row)
    else:
        every_tile = tl.arange(0, TILES)[None, :]
        peaks = tl.load(tile_peaks + places * TILES + every_tile, is_row & (every_tile < tiles), 0)
        step = float_of(tl.maximum(tl.max(peaks, 1, keep_dims=True), _SMALLEST_PEAK)) * (1 / 127.0)
        tl.store(row_scales + places, step, is_row & (tile == 0))
        tl.store(result + places.to(tl.int64) * (tiles * 256) + columns, _round_to_int8(values * (1 / step)), is_row)


@triton.jit(do_not_specialize=["scale_stride"])
def add_to_int8(
    result: tl.tensor,
    row_scales: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    peaks: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    gains: tl.tensor,
    rank: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    scale_stride: tl.tensor,
    REGRID: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """int8((codes * scale + change) / row_scales), where row_scales = REGRID * scale + peaks / 127 holds the sum."""
    tiles = tl.cdiv(inputs, COLUMNS)
    rows = tl.program_id(0) // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places, inside = rows.to(tl.int64) * inputs + columns, (rows < outputs) & (columns < inputs)
    old = tl.load(scale + rows * scale_stride, rows < outputs, 0.0)
    step = old * REGRID + tl.load(peaks + rows, rows < outputs, 0.0) * (1 / 127.0)
    step = float_of(tl.maximum(bits_of(step), _SMALLEST_PEAK))
    values = tl.load(codes + places, inside, 0).to(tl.float32) * old
    values += _change(down, up, gains, rows, columns, outputs, inputs, rank)
    tl.store(row_scales + rows, step, (rows < outputs) & (tl.program_id(0) % tiles == 0))
    tl.store(result + places, _round_to_int8(values * (1 / step)), inside)
