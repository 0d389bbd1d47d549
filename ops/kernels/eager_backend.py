"""The backend without Triton: comfy-kitchen's CUDA kernels where they are on and fit, and plain torch for the rest.

Each product is written straight into a tensor of its final dtype: torch computes it in float32 and casts as it stores,
so no float32 copy of a video's activations is ever made. Scales are never 0-dim, as torch would then round them to the
other operand's dtype first. They stay on the device, and no table is uploaded, which keeps each pass legal in a CUDA
graph.
"""

import comfy_kitchen
import torch
from comfy_kitchen.float_utils import roundup

from .. import devices
from ..formats import CODE_MAX, FP8, FP8_DTYPES, MXFP8, NVFP4, Shape
from ..gguf_blocks import decode_blocks
from ..lora.side_branch import SideBranch
from ..packed import PackedWeight
from ..swizzle import swizzle, unswizzle
from .backend import (
    EAGER,
    LEAST_REGRID,
    ROTATION,
    SMALLEST_INPUT_PEAK,
    Activations,
    Backend,
    InputSpec,
    Int8Weight,
    Scaling,
)
from .call import Call
from .lora_folding import half_product, scaled_weight
from .operands import ALIGNMENT, E4M3, MOST_ELEMENTS, aligned, constant, output_scales, padded

_E4M3_MAX = CODE_MAX["e4m3"]
_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1
_EXPONENT = 0x7F800000
_HALVES = (torch.bfloat16, torch.float16)


def _has_kitchen_kernel(tensor: torch.Tensor, values: int) -> bool:
    """Its kernels move 16 bytes at a time, and count in 32 bits."""
    fits = tensor.numel() % ALIGNMENT == 0 and values <= MOST_ELEMENTS
    return fits and devices.identify(tensor.device).kitchen_cuda


def _row_peaks(matrix: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(matrix, torch.inf, dim=1, keepdim=True, dtype=torch.float32)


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
        values = weight.qdata.view(scheme.code_type.dtype).to(torch.bfloat16)
    if weight.block_scale is not None:
        grouped = values.view(len(values), -1, scheme.format.group)
        groups = unswizzle(weight.block_scale)[: len(values), : grouped.shape[1], None]
        if scheme.format.scale_codes == "e4m3":
            factors = groups.view(E4M3)
        else:
            factors = _power_of_two(groups.int()).masked_fill_(groups == 255, torch.nan)
        grouped.mul_(factors.to(torch.bfloat16))
    return values[: scheme.shape[0], : scheme.shape[1]]


def _torch_dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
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


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    scheme = weight.scheme
    if kind := scheme.format.gguf:
        return decode_blocks(weight.qdata, kind, weight.scale, weight.qdata.new_empty(scheme.shape, dtype=dtype))
    is_plain = weight.scale.numel() == 1 and weight.padded_shape == scheme.shape and dtype in _HALVES
    if is_plain and _has_kitchen_kernel(weight.qdata, scheme.shape[0] * scheme.shape[1]):
        codes, scale = aligned(weight.qdata), weight.scale.reshape(())
        if scheme.format is FP8:
            return comfy_kitchen.dequantize_per_tensor_fp8(codes.view(FP8_DTYPES[scheme.codes]), scale, dtype)
        if scheme.format is NVFP4 and weight.block_scale is not None:
            return comfy_kitchen.dequantize_nvfp4(codes, scale, aligned(weight.block_scale).view(E4M3), dtype)
    return _torch_dequantize(weight, dtype)


def expand(weight: PackedWeight) -> tuple[torch.Tensor, torch.Tensor]:
    scheme = weight.scheme
    values = _unscaled(weight) if scheme.format.is_grouped else dequantize(weight, torch.float32)
    unit = scheme.format.largest_value / _E4M3_MAX if scheme.format.is_grouped else 1.0
    peaks = _row_peaks(values).clamp_min_(SMALLEST_INPUT_PEAK)
    power = _power_of_two(_exponent_above(peaks.mul_(1 / (_E4M3_MAX * unit))))
    codes = torch.mul(values, power.reciprocal().mul_(1 / unit), out=values.new_empty(scheme.shape, dtype=E4M3))
    scale = power.mul_(unit)
    if scheme.format.is_grouped:
        scale.mul_(output_scales(weight, scheme.shape[0]).t())
    return codes.view(torch.uint8), scale


def _encode_fp8(x: torch.Tensor, scale: torch.Tensor, shape: Shape, may_exceed: bool) -> torch.Tensor:
    if scale.numel() == 1 and devices.identify(x.device).kitchen_cuda:
        codes = comfy_kitchen.quantize_per_tensor_fp8(padded(x, (len(x), shape[1])), scale.reshape(()), E4M3)
        return padded(codes.view(torch.uint8), shape)
    if may_exceed:  # Torch casts what is out of range to NaN, or saturates, depending on its version.
        limit = (scale * _E4M3_MAX).to(x.dtype)
        x = torch.clamp(x, -limit, limit)
    return padded(torch.div(x, scale, out=x.new_empty(x.shape, dtype=E4M3)).view(torch.uint8), shape)


def encode_mxfp8(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and swizzled block scales, for values that are padded already."""
    grouped = values.view(len(values), -1, MXFP8.group)
    peaks = torch.linalg.vector_norm(grouped, torch.inf, dim=2).float()
    exponents = _exponent_above(peaks.clamp_min_(SMALLEST_INPUT_PEAK).mul_(1 / _E4M3_MAX))
    codes = torch.mul(grouped, _power_of_two(254 - exponents)[:, :, None], out=torch.empty_like(grouped, dtype=E4M3))
    return codes.view(torch.uint8).view(values.shape), swizzle(exponents.to(torch.uint8))


def encode_nvfp4(x: torch.Tensor, scale: torch.Tensor, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Through kitchen, which takes its CUDA kernel if that is on, and its own plain torch if not."""
    if scale.numel() > 1:  # Kitchen knows one scale a tensor.
        x, scale = torch.div(x, scale, out=torch.empty_like(x)), constant(1.0, (1,), torch.float32, x.device)
    if x.dtype not in _HALVES:  # Kitchen would leave its kernel for these, in silence.
        x = x.bfloat16()
    codes, groups = comfy_kitchen.quantize_nvfp4(padded(x, (len(x), columns)), scale.reshape(()), pad_16x=True)
    return codes, groups.view(torch.uint8)


def _input_scale(x: torch.Tensor, spec: InputSpec) -> torch.Tensor:
    """An expected scale is measured too. Trusting it would clamp a token that it does not cover."""
    if spec.scaling is Scaling.FIXED:
        assert spec.given is not None
        return spec.given
    peaks, top = _row_peaks(x), spec.format.largest_value
    # `rsub` scales a peak and keeps it from zero in one launch.
    if spec.scaling is Scaling.TOKEN:
        return torch.rsub(peaks, SMALLEST_INPUT_PEAK, alpha=-1 / top)
    twice_needed = torch.rsub(peaks.nan_to_num_(0, 0).amax(0, keepdim=True), SMALLEST_INPUT_PEAK, alpha=-2 / top)
    return twice_needed.view(torch.int32).bitwise_and_(_EXPONENT).view(torch.float32)


def quantize(x: torch.Tensor, spec: InputSpec) -> Activations:
    scale, groups = _input_scale(x, spec), None
    if spec.format is FP8:
        codes = _encode_fp8(x, scale, spec.shape, may_exceed=spec.scaling is Scaling.FIXED)
    else:
        codes, groups = encode_nvfp4(x, scale, spec.shape[1])
    if spec.scaling is Scaling.TOKEN and spec.given is not None:
        scale.mul_(spec.given)
    return Activations(codes, scale, groups)


def rescale(
    y: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    if columns is None:
        columns = rows
    elif rows.numel() == 1:
        columns = columns * rows
    else:
        y.mul_(rows)
    if bias is None:
        return torch.mul(y, columns, out=y.view(dtype))
    return torch.addcmul(bias, y, columns, out=y.view(dtype))


def to_int8(call: Call[PackedWeight], balance: torch.Tensor | None) -> Int8Weight:
    values, gain = scaled_weight(call, dequantize, room=1 if balance is None else 16)
    if balance is not None:
        values.div_(balance)
    values = padded(values, (roundup(len(values), ALIGNMENT), roundup(values.shape[1], ROTATION)))
    codes, scale = torch.ops.comfy_kitchen.quantize_int8_convrot_weight(values, ROTATION)
    return Int8Weight(codes, scale if gain == 1 else scale.div_(gain), ROTATION)


def add_to_int8(weight: Int8Weight, change: SideBranch, peaks: torch.Tensor) -> Int8Weight:
    """The sum is counted in steps of the new grid, where float16 is exact to a sixteenth of one."""
    old = weight.scale.reshape(-1, 1)
    scale = torch.add(old * LEAST_REGRID, peaks, alpha=1 / 127).clamp_min_(SMALLEST_INPUT_PEAK)
    values = half_product(weight.codes, old / scale)
    down_peaks = torch.linalg.vector_norm(change.down, torch.inf, dim=0, dtype=torch.float32).clamp_min_(1e-30)
    up = half_product(change.up.t(), change.gains * down_peaks / scale)
    values.addmm_(up, half_product(change.down, down_peaks.reciprocal()).t())
    return Int8Weight(values.round_().to(torch.int8), scale, weight.rotation)


BACKEND = Backend(EAGER, dequantize, expand, quantize, rescale, to_int8, add_to_int8)
