"""The vendors' FP8 and NVFP4 GEMMs: y = quantize(x) @ weight.T + bias, for an aligned x [M, K] and a weight [N, K]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import comfy_kitchen
import torch
import torch.nn.functional as F
from comfy_kitchen.float_utils import roundup

from ..formats import FP8, MXFP8, NVFP4, PER_CHANNEL, Format, Shape
from ..packed import PackedWeight
from ..scheme import Scheme
from ..swizzle import swizzled_shape
from .backend import SMALLEST_INPUT_PEAK, Backend, InputSpec, Scaling
from .call import Call, activate, smooth
from .lora_columns import append_branch
from .operands import (
    ALIGNMENT,
    E4M3,
    aligned,
    constant,
    cropped,
    fp8_codes,
    in_slices,
    output_scales,
    padded,
    padded_bias,
    wide_dtype,
)

Gemm = Callable[[torch.Tensor, PackedWeight, torch.Tensor | None, Backend], torch.Tensor]

_E8M0_ONE = 127


def run_gemm(gemm: Gemm, call: Call[PackedWeight], backend: Backend) -> torch.Tensor:
    """The whole call on a GEMM, whose result may be padded on both axes."""
    x, outputs = activate(call.x, call.input_act), call.weight.scheme.shape[0]
    weight, backend = append_branch(call, backend)

    def multiply(x: torch.Tensor) -> torch.Tensor:
        return cropped(gemm(aligned(x), weight, call.bias, backend), len(x), outputs)

    return call.add_branch(in_slices(multiply, smooth(x, call.smoothing), outputs), x)


@cache
def expanded_scheme(scheme: Scheme) -> Scheme:
    return replace(scheme, format_name=FP8.name, codes=FP8.codes, block=PER_CHANNEL)


def run_expanded(gemm: Gemm, call: Call[PackedWeight], backend: Backend) -> torch.Tensor:
    """`run_gemm` with the weight as per-channel FP8 for this call, for a GPU that lacks the format's own GEMM."""
    weight, input_scale = call.weight, None
    if weight.input_scale is not None and weight.scheme.activations == "static":
        # NVFP4's was calibrated for codes that reach 6 x 448.
        input_scale = weight.input_scale * (weight.scheme.format.largest_value / FP8.largest_value)
    codes, scale = backend.expand(weight)
    expanded = replace(call, weight=PackedWeight(expanded_scheme(weight.scheme), codes, scale, None, input_scale))
    y = run_gemm(gemm, expanded, backend)
    call.lora_way = expanded.lora_way
    return y


def _one(like: torch.Tensor) -> torch.Tensor:
    return constant(1.0, (1, 1), torch.float32, like.device)


def input_spec(weight: PackedWeight, format: Format, shape: Shape) -> InputSpec:
    """Applies the `activations` option."""
    mode, input_scale = weight.scheme.activations, weight.input_scale
    if mode == "static":
        given = _one(weight.scale) if input_scale is None else input_scale.clamp_min(SMALLEST_INPUT_PEAK)
        return InputSpec(format, shape, Scaling.FIXED, given.reshape(1, 1))
    if mode == "per-tensor":
        return InputSpec(format, shape, Scaling.MEASURED)
    # A token's own FP8 scale keeps its largest value exact, which is worth many dB where that value dominates.
    if mode == "per-token" or format is FP8 or weight.scale.numel() > 1:
        return InputSpec(format, shape, Scaling.TOKEN)
    if input_scale is None:
        return InputSpec(format, shape, Scaling.MEASURED)
    return InputSpec(format, shape, Scaling.EXPECTED, input_scale.reshape(1, 1))


def _fp8_input(
    x: torch.Tensor, weight: PackedWeight, shape: Shape, backend: Backend
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """e4m3 codes, and the scales of the product's rows, [M or 1, 1], and of its columns, [1, N padded] or none."""
    spec, columns = input_spec(weight, FP8, shape), None
    if spec.scaling is not Scaling.TOKEN or weight.scale.numel() > 1:
        columns = output_scales(weight, roundup(len(weight.qdata), ALIGNMENT))
    elif weight.scheme.format.stores_float_scale:
        spec = spec._replace(given=weight.scale)  # In the tokens' scales it costs no launch and no pass.
    codes, rows, _ = backend.quantize(x, spec)
    return codes.view(E4M3), rows, columns


def fp8_scaled(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    """cuBLAS's tensor-wise GEMM, which every build of torch has. Scales for tokens and channels follow in place."""
    codes = fp8_codes(weight)
    shape, bias = (len(x), codes.shape[1]), padded_bias(bias, len(codes))
    spec = input_spec(weight, FP8, shape)
    takes_bias = bias is None or x.dtype != torch.float32
    if spec.scaling is not Scaling.TOKEN and weight.scale.numel() == 1 and takes_bias:
        x_codes, x_scale, _ = backend.quantize(x, spec)
        scales = x_scale, aligned(weight.scale)
        return torch._scaled_mm(x_codes.view(E4M3), codes.t(), *scales, bias=bias, out_dtype=x.dtype)
    x_codes, rows, columns = _fp8_input(x, weight, shape, backend)
    y = torch._scaled_mm(x_codes, codes.t(), _one(x), _one(x), out_dtype=wide_dtype(x.dtype))
    return backend.rescale(y, rows, columns, bias, x.dtype)


def fp8_rowwise(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    """Torch's row-wise GEMM, which applies the scales of tokens and channels itself."""
    codes = fp8_codes(weight)
    outputs, inputs = codes.shape
    x_codes, rows, columns = _fp8_input(x, weight, (len(x), inputs), backend)
    if columns is None:
        columns = constant(1.0, (1, outputs), torch.float32, x.device)
    # Some versions check the stride of an axis of length 1 too, and `view` sets it.
    scales = aligned(rows.expand(len(x), 1)).view(-1).view(-1, 1), columns.view(-1).view(1, -1)
    if bias is None and x.dtype != torch.bfloat16:  # Some versions take the output's type from the bias.
        bias = constant(0.0, (outputs,), x.dtype, x.device)
    bias = padded_bias(bias, outputs)
    return torch._scaled_mm(x_codes, codes.t(), *scales, bias=bias, out_dtype=x.dtype, use_fast_accum=True)


def fp8_tiles(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    """cuBLAS's block-wise GEMM, which only Hopper has, for 128x128 tiles with no short edge."""
    (outputs, inputs), (row_tiles, tiles) = weight.scheme.shape, weight.scheme.grid
    tokens = roundup(len(x), ALIGNMENT)  # cuBLAS wants each column of either scale grid to start on 16 bytes.
    x_codes, x_scale, _ = backend.quantize(x, input_spec(weight, FP8, (tokens, inputs)))
    x_scales = padded(x_scale.expand(len(x), 1), (tokens, 1)).view(1, tokens).repeat(tiles, 1)
    scales = padded(weight.scale, (row_tiles, roundup(tiles, 4))).view(-1).view(row_tiles, -1)
    return F.scaled_mm(
        *(x_codes.view(E4M3), fp8_codes(weight).t()),
        *(x_scales.t(), F.ScalingType.BlockWise1x128, scales.t(), F.ScalingType.BlockWise128x128),
        bias=padded_bias(bias, outputs),
        output_dtype=x.dtype,
    )


def _unit_block_scales(codes: torch.Tensor) -> torch.Tensor:
    return constant(_E8M0_ONE, swizzled_shape(len(codes), codes.shape[1] // MXFP8.group), torch.uint8, codes.device)


def mxfp8(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    """Blackwell's MXFP8 GEMM. The input and plain FP8 weights get block scales of 1: an RTX 50 runs that faster."""
    codes = fp8_codes(weight, MXFP8.group)
    x_codes, rows, columns = _fp8_input(x, weight, (len(x), codes.shape[1]), backend)
    groups = _unit_block_scales(codes) if weight.block_scale is None else aligned(weight.block_scale)
    scales = _unit_block_scales(x_codes).view(torch.float8_e8m0fnu), groups.view(torch.float8_e8m0fnu)
    y = torch._scaled_mm(x_codes, codes.t(), *scales, out_dtype=wide_dtype(x.dtype))
    return backend.rescale(y, rows, columns, padded_bias(bias, len(codes)), x.dtype)


def nvfp4(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
    """Blackwell's NVFP4 GEMM, through comfy-kitchen: its CUDA backend if that is on, and torch's if not."""
    assert weight.block_scale is not None
    # cuBLAS wants K in multiples of 32. The block scales are padded to 64 columns already.
    outputs, inputs = weight.padded_shape[0], roundup(weight.padded_shape[1], 32)
    codes, bias = padded(weight.qdata, (outputs, inputs // 2)), padded_bias(bias, outputs)
    x_codes, x_scale, x_groups = backend.quantize(x, input_spec(weight, NVFP4, (roundup(len(x), ALIGNMENT), inputs)))
    assert x_groups is not None
    groups = x_groups.view(E4M3), aligned(weight.block_scale).view(E4M3)

    # Scales go in as the two tensor scales: kitchen's eager backend ignores `alpha`. Before torch 2.10 that backend
    # applies them only after rounding to the output dtype, and the CUDA backend has no float32 output.
    takes_dtype = x.dtype == torch.bfloat16 or (x.dtype == torch.float16 and hasattr(F, "scaled_mm"))
    if takes_dtype and x_scale.numel() == weight.scale.numel() == 1:
        scales = x_scale.reshape(()), aligned(weight.scale).reshape(())
        return comfy_kitchen.scaled_mm_nvfp4(x_codes, codes, *scales, *groups, bias=bias, out_dtype=x.dtype)
    one = _one(x).reshape(())
    y = comfy_kitchen.scaled_mm_nvfp4(x_codes, codes, one, one, *groups, out_dtype=torch.bfloat16)[: len(x)]
    if x.dtype == torch.float32:
        y = y.float()
    return backend.rescale(y, x_scale, output_scales(weight, outputs), bias, x.dtype)
