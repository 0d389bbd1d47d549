"""Our own W8A8 GEMM, for FP8 weights whose scales vary along K. It applies them as it sums."""

import torch
import triton
import triton.language as tl
from comfy_kitchen.float_utils import roundup

from .. import devices
from ..formats import FP8
from ..packed import PackedWeight
from .backend import Backend
from .float_gemms import input_spec
from .operands import E4M3, constant, fp8_codes, output_scales, padded_bias

_ROWS, _COLUMNS, _WARPS = 128, 128, 8
_DEPTH = 64  # The longest step along K. A narrower scale block shortens it.
_BAND = 8  # Row tiles that run together, so that they share the weight's columns in the L2 cache.
# Triton 3.8 prefetches a lone dot's operands byte by byte, which doubles Ada's loop. With two dots it does not.
_ADA_UNROLL = 2 if devices.release(triton.__version__) >= (3, 8) else 1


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
    STEPS_PER_BLOCK: tl.constexpr,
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
        scales = tl.load(weight_scales + step // STEPS_PER_BLOCK * scale_columns + columns)
        total += tl.dot(tl.load(a), tl.load(b)) * scales[None, :]
        a += DEPTH
        b += DEPTH
    total *= tl.load(x_scales + x_rows * x_scale_stride)[:, None]
    total += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)[None, :]
    inside = (rows[:, None] < tokens) & (columns[None, :] < outputs)
    tl.store(y + rows.to(tl.int64)[:, None] * outputs + columns[None, :], total.to(y.dtype.element_ty), inside)


def fp8_triton(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    block = weight.scheme.block[1]
    depth = min(_DEPTH, block & -block)
    codes = fp8_codes(weight, depth)
    tokens, (outputs, inputs) = len(x), codes.shape
    x_codes, x_scales, _ = backend.quantize(x, input_spec(weight, FP8, (tokens, inputs)))
    scales = output_scales(weight, roundup(outputs, _COLUMNS))
    bias = constant(0.0, (outputs,), x.dtype, x.device) if bias is None else padded_bias(bias, outputs)
    is_ada = devices.identify(x.device).family == "ada"
    stages = 3 if is_ada else 4
    y = x.new_empty((tokens, outputs))
    gemm[(triton.cdiv(tokens, _ROWS) * triton.cdiv(outputs, _COLUMNS),)](
        *(y, x_codes.view(E4M3), codes, x_scales, scales, bias),
        *(tokens, outputs, inputs, scales.shape[1], int(x_scales.numel() > 1)),
        STEPS_PER_BLOCK=block // depth,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        DEPTH=depth,
        STAGES=stages,
        UNROLL=_ADA_UNROLL if is_ada else 1,
        BAND=_BAND,
        num_warps=_WARPS,
        num_stages=stages,
        enable_fp_fusion=True,  # Triton 3.10 turns it off, which would add an instruction for each sum in each step.
    )
    return y
