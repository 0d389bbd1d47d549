"""The Triton kernels on either side of a GEMM: one quantizes its input, and one scales its output.

Row offsets have 64 bits, since a video batch passes 2^31 elements. Neither is specialized on the token count, so a new
one compiles nothing.
"""

import triton
import triton.language as tl

from .triton_codes import bits_of, decode, encode_e2m1, encode_e4m3, exponent_above, float_of, swizzled_offsets

# Where a launch gets its scale.
GIVEN = tl.constexpr(0)  # Reads `given`.
TOKEN = tl.constexpr(1)  # Reads each row twice, the second time from the cache, and writes `scale`.
GUESS = tl.constexpr(2)  # As GIVEN, with headroom, and records the true peak.
MEASURE = tl.constexpr(3)  # Only records the peak.
CORRECT = tl.constexpr(4)  # After GUESS: writes `scale`, and returns at once if the guess has held.
FINISH = tl.constexpr(5)  # After MEASURE.

# Each program records its peak in a place of its own, unless they are more than this. Only then is zeroing needed.
PEAK_PLACES = tl.constexpr(1024)

_SMALLEST_PEAK = tl.constexpr(47 << 23)  # The bits of SMALLEST_INPUT_PEAK.
_INFINITY = tl.constexpr(0x7F800000)
_HEADROOM = tl.constexpr(4.0)  # Over a file's scale, rounded down to a power of two. Other prompts have other peaks.
_MOST_SLACK = tl.constexpr(256.0)  # A guess that is larger than needed by more than this loses small values.


@triton.jit
def _load(x: tl.tensor, rows: tl.tensor, columns: tl.tensor, tokens: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    return tl.load(x + rows * inputs + columns[None, :], (rows < tokens) & (columns[None, :] < inputs), 0.0)


@triton.jit
def _add_product(
    hidden: tl.tensor, values: tl.tensor, down: tl.tensor, columns: tl.tensor, inputs: tl.tensor, rank: tl.tensor
) -> tl.tensor:
    ranks = tl.arange(0, hidden.shape[1])[None, :]
    factor = tl.load(down + columns[:, None] * rank + ranks, (columns[:, None] < inputs) & (ranks < rank), 0.0)
    return tl.dot(values, factor, hidden)


@triton.jit
def _store_codes(
    codes: tl.tensor,
    block_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    gap_start: tl.tensor,
    gap_stop: tl.tensor,
    tokens: tl.tensor,
    code_rows: tl.tensor,
    code_columns: tl.tensor,
    width: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """Encodes a tile whose first column is `start`, and leaves the columns of the gap alone."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    PER_BYTE: tl.constexpr = 2 if GROUP == 16 else 1
    if GROUP == 1:
        packed = encode_e4m3(values * (1.0 / scale))
    else:
        grouped = tl.reshape(values, (ROWS, COLUMNS // GROUP, GROUP))
        peaks = float_of(tl.max(bits_of(grouped), 2))
        scales = encode_e4m3(peaks * (1.0 / (scale * 6.0)))
        steps = decode(scales, "e4m3") * scale
        factors = tl.where(steps > 0, 1.0 / tl.maximum(steps, 1e-37), 0.0)
        even, odd = tl.split(tl.reshape(encode_e2m1(grouped * factors[:, :, None]), (ROWS, COLUMNS // 2, 2)))
        packed = (even << 4 | odd).to(tl.uint8)
        groups = start // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :]
        # cuBLAS reads the padding of the block scales, and wants it to be zero.
        scales = tl.where((rows < tokens) & (groups * GROUP < code_columns), scales, 0).to(tl.uint8)
        is_mine = (groups < width) & ((groups * GROUP < gap_start) | (groups * GROUP >= gap_stop))
        tl.store(block_scale + swizzled_offsets(rows, groups, width), scales, is_mine)
    places = start // PER_BYTE + tl.arange(0, COLUMNS // PER_BYTE)[None, :]
    row_bytes = tl.multiple_of(code_columns // PER_BYTE, 16)
    is_outside_gap = (places < gap_start // PER_BYTE) | (places >= gap_stop // PER_BYTE)
    tl.store(codes + rows * row_bytes + places, packed, (rows < code_rows) & (places < row_bytes) & is_outside_gap)


@triton.jit(do_not_specialize=["tokens", "code_rows", "width"])
def quantize(
    codes: tl.tensor,
    block_scale: tl.tensor,
    scale: tl.tensor,
    program_peaks: tl.tensor,
    x: tl.tensor,
    given: tl.tensor,
    down: tl.tensor,
    gains: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    code_rows: tl.tensor,
    code_columns: tl.tensor,
    width: tl.tensor,
    tail_start: tl.tensor,
    rank: tl.tensor,
    SOURCE: tl.constexpr,
    GROUP: tl.constexpr,
    TOP: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """FP8 for a `GROUP` of 1, and NVFP4 for 16. Each program takes whole rows, and works out their LoRA columns too.

    `RANK` is the tail's width as a power of two, or 0. `width` is that of `block_scale`. `program_peaks` are int32.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    hidden = tl.zeros((ROWS, RANK if RANK > 0 else 1), tl.float32)
    if RANK > 0:
        ranks = tl.arange(0, RANK)[None, :]
        hidden_gains = tl.load(gains + ranks, ranks < rank, 0.0)

    MEASURES_FIRST: tl.constexpr = SOURCE == TOKEN or SOURCE == MEASURE
    peaks = tl.full((ROWS, COLUMNS), _SMALLEST_PEAK, tl.int32)
    if MEASURES_FIRST:
        for step in tl.range(tl.cdiv(inputs, COLUMNS), num_stages=STAGES):
            columns = step * COLUMNS + tl.arange(0, COLUMNS)
            values = _load(x, rows, columns, tokens, inputs)
            peaks = tl.maximum(peaks, bits_of(values.to(tl.float32)))
            if RANK > 0:
                hidden = _add_product(hidden, values, down, columns, inputs, rank)

    if SOURCE == TOKEN:
        row_peaks = tl.max(peaks, 1)
        if RANK > 0:
            row_peaks = tl.maximum(row_peaks, tl.max(bits_of(hidden * hidden_gains), 1))
        divisor = float_of(row_peaks)[:, None] * (1 / TOP)
        tl.store(scale + rows, divisor if given is None else divisor * tl.load(given), rows < tokens)
    elif SOURCE == GIVEN:
        divisor = tl.load(given)
    elif SOURCE == GUESS or SOURCE == CORRECT:
        divisor = float_of(bits_of(tl.load(given)) & _INFINITY) * _HEADROOM
    if SOURCE == CORRECT or SOURCE == FINISH:
        places = tl.arange(0, PEAK_PLACES)
        peak = tl.max(tl.load(program_peaks + places, places < tl.num_programs(0), 0), 0)
        needed = float_of(exponent_above(float_of(peak) * (1 / TOP)) << 23)
        if SOURCE == CORRECT:
            has_held = (needed <= divisor) & (needed * _MOST_SLACK >= divisor)
            tl.store(scale, tl.where(has_held, divisor, needed), tl.program_id(0) == 0)
            if has_held:
                return
        else:
            tl.store(scale, needed, tl.program_id(0) == 0)
        divisor = needed

    if SOURCE != MEASURE:
        for step in tl.range(tl.cdiv(tl.maximum(code_columns, width * GROUP), COLUMNS), num_stages=STAGES):
            columns = step * COLUMNS + tl.arange(0, COLUMNS)
            values = _load(x, rows, columns, tokens, inputs)
            if SOURCE == GUESS:
                peaks = tl.maximum(peaks, bits_of(values.to(tl.float32)))
            if RANK > 0 and not MEASURES_FIRST:
                hidden = _add_product(hidden, values, down, columns, inputs, rank)
            _store_codes(
                codes,
                block_scale,
                values.to(tl.float32),
                divisor,
                rows,
                step * COLUMNS,
                tail_start,
                tail_start + RANK,
                tokens,
                code_rows,
                code_columns,
                width,
                GROUP,
            )
        if RANK > 0:
            _store_codes(
                codes,
                block_scale,
                hidden * hidden_gains,
                divisor,
                rows,
                tail_start,
                tail_start,
                tail_start,
                tokens,
                code_rows,
                code_columns,
                width,
                GROUP,
            )

    if SOURCE == GUESS or SOURCE == MEASURE:
        row_peaks = tl.max(peaks, 1)
        if RANK > 0:
            row_peaks = tl.maximum(row_peaks, tl.max(bits_of(hidden * hidden_gains), 1))
        finite_peak = tl.max(tl.where(row_peaks < _INFINITY, row_peaks, _SMALLEST_PEAK), 0)
        if tl.num_programs(0) <= PEAK_PLACES:
            tl.store(program_peaks + tl.program_id(0), finite_peak)
        else:
            tl.atomic_max(program_peaks + tl.program_id(0) % PEAK_PLACES, finite_peak, sem="relaxed")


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
