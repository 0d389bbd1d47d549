"""The Triton kernel that applies the scales which a vendor's GEMM cannot."""

import triton
import triton.language as tl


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
