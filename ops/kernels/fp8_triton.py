"""Our own W8A8 GEMM. It applies the weight's scales inside the kernel, so it takes any block shape."""

import torch
import triton
import triton.language as tl

from .. import devices
from ..formats import WHOLE
from ..packed import PackedWeight
from ..swizzle import round_up
from .backend import Backend
from .operands import cropped, fp8_activations, fp8_codes, output_scales, padded_bias
from .tiles import tile_for

# The longest step along K, by architecture. A narrower scale block shortens it.
_DEPTHS = {"ada": 64, "hopper": 128, "blackwell": 128, "blackwell-geforce": 64, "amd": 64}
# Triton 3.8 prefetches a lone dot's operands byte by byte, which doubles Ada's loop. With two dots it does not.
_ADA_UNROLL = 2 if devices.release(triton.__version__) >= (3, 8) else 1
BAND = 8  # Row tiles that run together, so that they share the weight's columns in the L2 cache.


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, CODES: tl.constexpr, UNIT_SCALES: tl.constexpr) -> tl.tensor:
    if UNIT_SCALES:  # The same sums, by the instruction that an RTX 50 runs at twice the rate.
        a_ones = tl.full((a.shape[0], a.shape[1] // 32), 127, tl.uint8)
        b_ones = tl.full((b.shape[1], b.shape[0] // 32), 127, tl.uint8)
        result = tl.dot_scaled(a, a_ones, "e4m3", b, b_ones, CODES, total)
    else:
        result = tl.dot(a, b, total)
    return result


@triton.jit(do_not_specialize=["tokens", "x_scale_stride"])
def gemm(
    y: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    scale_columns: tl.tensor,
    x_scale_stride: tl.tensor,
    CODES: tl.constexpr,
    STEPS_PER_BLOCK: tl.constexpr,
    UNIT_SCALES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """`inputs` is a multiple of `DEPTH` and `scale_columns` one of `COLUMNS`, so the loop needs no mask."""
    per_band = BAND * tl.cdiv(outputs, COLUMNS)
    first_tile = tl.program_id(0) // per_band * BAND
    height = tl.minimum(tl.cdiv(tokens, ROWS) - first_tile, BAND)
    place = tl.program_id(0) % per_band
    rows = (first_tile + place % height) * ROWS + tl.arange(0, ROWS)
    columns = place // height * COLUMNS + tl.arange(0, COLUMNS)

    # Rows and columns past the edge repeat the last one, and are dropped at the store.
    x_rows = tl.minimum(rows, tokens - 1).to(tl.int64)
    weight_rows = tl.minimum(columns, outputs - 1).to(tl.int64)
    a = x + x_rows[:, None] * inputs + tl.arange(0, DEPTH)[None, :]
    b = weight + weight_rows[None, :] * inputs + tl.arange(0, DEPTH)[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Given here, the stages also fetch the scales ahead of their use, and not only the dot's operands.
    for step in tl.range(inputs // DEPTH, num_stages=STAGES, loop_unroll_factor=UNROLL):
        if STEPS_PER_BLOCK == 0:
            total = _dot(tl.load(a), tl.load(b), total, CODES, UNIT_SCALES)
        else:
            scales = tl.load(weight_scales + step // STEPS_PER_BLOCK * scale_columns + columns)
            part = _dot(tl.load(a), tl.load(b), tl.zeros((ROWS, COLUMNS), tl.float32), CODES, UNIT_SCALES)
            total += part * scales[None, :]
        a += DEPTH
        b += DEPTH
    if STEPS_PER_BLOCK == 0:
        total *= tl.load(weight_scales + columns)[None, :]
    total *= tl.load(x_scales + x_rows * x_scale_stride)[:, None]
    total += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)[None, :]
    inside = (rows[:, None] < tokens) & (columns[None, :] < outputs)
    tl.store(y + rows.to(tl.int64)[:, None] * outputs + columns[None, :], total.to(y.dtype.element_ty), inside)


def linear(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend, unit_scales: bool = False
) -> torch.Tensor:
    family, tile = devices.identify(x.device).family, tile_for("gemm", x.device)
    block = weight.scheme.block[1]
    depth = _DEPTHS[family] if block == WHOLE else min(_DEPTHS[family], block & -block)
    codes = fp8_codes(weight, depth)
    tokens, (outputs, inputs) = len(x), codes.shape
    x_codes, x_scales = fp8_activations(x, weight, (tokens, inputs), backend, has_epilogue=True)
    scales = output_scales(weight, round_up(outputs, tile.columns))
    y = x.new_empty((tokens, outputs))
    gemm[(triton.cdiv(tokens, tile.rows) * triton.cdiv(outputs, tile.columns),)](
        *(y, x_codes, codes, x_scales, scales, x.new_zeros(outputs) if bias is None else padded_bias(bias, outputs)),
        *(tokens, outputs, inputs, scales.shape[1], int(x_scales.numel() > 1)),
        CODES=weight.scheme.codes,
        STEPS_PER_BLOCK=block // depth,
        UNIT_SCALES=unit_scales,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=depth,
        STAGES=tile.stages,
        UNROLL=_ADA_UNROLL if family == "ada" else 1,
        BAND=BAND,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return cropped(y, x, weight)


def unit_scale_linear(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend
) -> torch.Tensor:
    return linear(x, weight, bias, backend, unit_scales=True)
