"""Plain torch, for CUDA and ROCm devices that have neither Triton nor comfy-kitchen's own kernels.

Each product is written straight into a tensor of its final dtype: torch computes it in float32 and casts as it stores,
so no float32 copy of a video's activations is ever made. Scales are never 0-dim, as torch would then round them to the
other operand's dtype first. No table is cached or uploaded, which keeps every pass legal in a CUDA graph.
"""

import comfy_kitchen
import torch

from ..formats import CODE_MAX, FP8, FP8_DTYPES, MXFP8
from ..packed import PackedWeight
from ..swizzle import swizzle, unswizzle
from . import stepwise
from .backend import SMALLEST_INPUT_PEAK, Activations, Backend, Quantizing, Scaling, Shape
from .operands import E4M3, output_scales, padded

_E4M3_MAX = CODE_MAX["e4m3"]
_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1


def _exponent_above(values: torch.Tensor) -> torch.Tensor:
    """The biased exponent of the next power of two, for floats that are not negative."""
    return ((values.view(torch.int32) & 0x7FFFFFFF).clamp_max_(253 << _MANTISSA_BITS) + _MANTISSA) >> _MANTISSA_BITS


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    return (exponent << _MANTISSA_BITS).clamp_min_(1 << 22).view(torch.float32)  # 2^-127 is subnormal.


def _e2m1_values(qdata: torch.Tensor) -> torch.Tensor:
    """In bfloat16, through a table of pairs. An e2m1 code's bits, placed in an e4m3 byte, are a 64th of its value."""
    every_byte = torch.arange(256, device=qdata.device)
    nibbles = torch.stack([every_byte >> 4, every_byte & 15], dim=1)
    table = ((nibbles & 7) << 2 | (nibbles & 8) << 4).to(torch.uint8).view(E4M3).to(torch.bfloat16).mul_(64)
    pairs = table.view(torch.int32).flatten().index_select(0, qdata.flatten().int())
    return pairs.view(torch.bfloat16).view(len(qdata), -1)


def _unscaled(weight: PackedWeight) -> torch.Tensor:
    """Codes times their block scales, which bfloat16 holds exactly."""
    scheme = weight.scheme
    if scheme.code_type.dtype is None:
        values = _e2m1_values(weight.qdata)
    else:
        values = weight.qdata.view(FP8_DTYPES[scheme.codes]).to(torch.bfloat16)
    if weight.block_scale is not None:
        grouped = values.view(len(values), -1, scheme.traits.group)
        groups = unswizzle(weight.block_scale)[: len(values), : grouped.shape[1], None]
        if scheme.traits.scale_codes == "e4m3":
            factors = groups.view(E4M3)
        else:
            factors = _power_of_two(groups.int()).masked_fill_(groups == 255, torch.nan)
        grouped.mul_(factors.to(torch.bfloat16))
    return values[: scheme.shape[0], : scheme.shape[1]]


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    outputs, inputs = weight.scheme.shape
    values = _unscaled(weight)
    in_place = dtype.itemsize == 2 and values.stride() == (inputs, 1)
    result = values.view(dtype) if in_place else values.new_empty((outputs, inputs), dtype=dtype)
    scales = output_scales(weight, outputs).t()
    width = min(weight.scheme.block_shape[1], inputs)
    blocks, edge = divmod(inputs, width)
    body, target = (part[:, : inputs - edge].unflatten(1, (blocks, width)) for part in (values, result))
    torch.mul(body, scales[:, :blocks, None], out=target)
    if edge:
        torch.mul(values[:, -edge:], scales[:, blocks:], out=result[:, -edge:])
    return result


def expand(weight: PackedWeight) -> tuple[torch.Tensor, torch.Tensor]:
    scheme = weight.scheme
    values = _unscaled(weight) if scheme.traits.is_grouped else dequantize(weight, torch.float32)
    unit = scheme.traits.largest_value / _E4M3_MAX
    peaks = stepwise.token_peaks(values).clamp_min_(SMALLEST_INPUT_PEAK)
    power = _power_of_two(_exponent_above(peaks.mul_(1 / (_E4M3_MAX * unit))))
    codes = torch.mul(values, power.reciprocal().mul_(1 / unit), out=values.new_empty(scheme.shape, dtype=E4M3))
    scale = power.mul_(unit)
    if scheme.traits.is_grouped:
        scale.mul_(output_scales(weight, scheme.shape[0]).t())
    return codes.view(torch.uint8), scale


def _encode_fp8(x: torch.Tensor, scale: torch.Tensor, shape: Shape, may_exceed: bool) -> torch.Tensor:
    if may_exceed:  # Torch casts what is out of range to NaN, or saturates, depending on its version.
        limit = (scale * _E4M3_MAX).to(x.dtype)
        x = torch.clamp(x, -limit, limit)
    codes = torch.mul(x, scale.reciprocal(), out=x.new_empty(x.shape, dtype=E4M3))
    return padded(codes.view(torch.uint8), shape)


def _encode_mxfp8(x: torch.Tensor, gain: torch.Tensor | None, shape: Shape) -> tuple[torch.Tensor, torch.Tensor]:
    grouped, factor = padded(x, shape).view(shape[0], -1, MXFP8.group), 1.0 if gain is None else gain
    peaks = torch.linalg.vector_norm(grouped, torch.inf, dim=2).float().mul_(factor)
    exponents = _exponent_above(peaks.abs_().clamp_min_(SMALLEST_INPUT_PEAK).mul_(1 / _E4M3_MAX))
    factors = _power_of_two(254 - exponents).mul_(factor).unsqueeze(2)
    codes = torch.mul(grouped, factors, out=x.new_empty(grouped.shape, dtype=E4M3))
    return codes.view(torch.uint8).view(shape), swizzle(exponents.to(torch.uint8)).contiguous()


def _encode_nvfp4(x: torch.Tensor, scale: torch.Tensor, shape: Shape) -> tuple[torch.Tensor, torch.Tensor]:
    """Through kitchen, which takes its CUDA kernel if that is on, and its own plain torch if not."""
    if scale.numel() > 1:  # Kitchen knows one scale a tensor.
        x, scale = torch.div(x, scale, out=torch.empty_like(x)), scale.new_ones(())
    codes, groups = comfy_kitchen.quantize_nvfp4(padded(x, (len(x), shape[1])), scale.reshape(()), pad_16x=True)
    return codes, groups.view(torch.uint8)


def encode(x: torch.Tensor, wanted: Quantizing) -> tuple[torch.Tensor, torch.Tensor | None]:
    if wanted.format is MXFP8:
        return _encode_mxfp8(x, wanted.given, wanted.shape)
    assert wanted.given is not None
    if wanted.format is FP8:
        return _encode_fp8(x, wanted.given, wanted.shape, wanted.scaling in (Scaling.FIXED, Scaling.EXPECTED)), None
    return _encode_nvfp4(x, wanted.given, wanted.shape)


def quantize(x: torch.Tensor, wanted: Quantizing) -> Activations:
    if wanted.scaling is Scaling.EXPECTED:  # Here, clamping to a scale costs more than measuring one.
        wanted = wanted._replace(scaling=Scaling.MEASURED, given=None)
    return stepwise.quantize(encode, x, wanted)


def rescale(
    y: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    if rows.numel() == 1:
        columns = columns * rows
    else:
        y.mul_(rows)
    if bias is None:
        return torch.mul(y, columns, out=y.view(dtype))
    return torch.addcmul(bias, y, columns, out=y.view(dtype))


BACKEND = Backend("torch", dequantize, expand, quantize, rescale)
