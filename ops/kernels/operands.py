"""What the GPU kernels share: padding, alignment, and the way each input is scaled."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from ..formats import FP8, FP8_DTYPES
from ..packed import PackedWeight
from ..swizzle import round_up
from .backend import SMALLEST_INPUT_PEAK, Backend, Kernel, Quantizing, Scaling, Shape

E4M3 = torch.float8_e4m3fn
ALIGNMENT = 16  # Of addresses in bytes, and of K and N in elements: cuBLASLt demands it, and Triton recompiles without.
MOST_ELEMENTS = 2**31 - 1


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and aligned. Hosts hand out weights, scales and biases as views into larger buffers."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def padded(matrix: torch.Tensor, shape: Shape) -> torch.Tensor:
    rows, columns = matrix.shape
    if (rows, columns) == shape:
        return dense(matrix)
    return dense(F.pad(matrix, (0, shape[1] - columns, 0, shape[0] - rows)))


def padded_bias(bias: torch.Tensor | None, outputs: int) -> torch.Tensor | None:
    if bias is None:
        return None
    return dense(bias) if len(bias) == outputs else F.pad(bias, (0, outputs - len(bias)))


def cropped(y: torch.Tensor, x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    shape = x.shape[0], weight.scheme.shape[0]
    return y if y.shape == shape else y[: shape[0], : shape[1]].contiguous()


def fp8_codes(weight: PackedWeight, k_multiple: int = ALIGNMENT) -> torch.Tensor:
    """The codes as a GEMM takes them. Only a weight of an unaligned shape is copied, for the length of the call."""
    outputs, inputs = weight.qdata.shape
    shape = round_up(outputs, ALIGNMENT), round_up(inputs, k_multiple)
    return padded(weight.qdata, shape).view(FP8_DTYPES[weight.scheme.codes])


def output_scales(weight: PackedWeight, outputs: int) -> torch.Tensor:
    """`scale` as [blocks along K, outputs]: one entry for each output channel, padding included."""
    scales, rows = weight.scale.t(), weight.scheme.block_shape[0]
    if rows > 1:
        scales = scales.unsqueeze(2).expand(-1, -1, rows).flatten(1)[:, : weight.scheme.shape[0]]
    return padded(scales, (scales.shape[0], outputs))


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for a product whose scales are still to come. Unscaled sums overflow float16."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


def input_scaling(weight: PackedWeight, has_epilogue: bool = False) -> tuple[Scaling, torch.Tensor | None]:
    """The `activations` option for a kernel. `auto` scales each token where an epilogue makes that free."""
    mode, input_scale = weight.scheme.activations, weight.input_scale
    if mode == "static":
        given = weight.scale.new_ones(()) if input_scale is None else input_scale.clamp_min(SMALLEST_INPUT_PEAK)
        return Scaling.FIXED, given.reshape(1, 1)
    if mode == "per-token" or (mode == "auto" and (has_epilogue or weight.scale.numel() > 1)):
        return Scaling.TOKEN, None
    if mode == "auto" and input_scale is not None:
        return Scaling.EXPECTED, input_scale.reshape(1, 1)
    return Scaling.MEASURED, None


def fp8_activations(
    x: torch.Tensor, weight: PackedWeight, shape: Shape, backend: Backend, has_epilogue: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 codes and their scale."""
    codes, scale, _ = backend.quantize(x, Quantizing(FP8, shape, *input_scaling(weight, has_epilogue)))
    assert scale is not None
    return codes.view(E4M3), scale


def in_slices(kernel: Kernel) -> Kernel:
    """Keeps each call of a kernel that is not ours under 2^31 elements, since its offsets may have 32 bits."""

    def sliced(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
        step = max(1, MOST_ELEMENTS // round_up(max(weight.scheme.shape), 256) // 128) * 128
        if len(x) <= step:
            return kernel(x, weight, bias, backend)
        y = x.new_empty((len(x), weight.scheme.shape[0]))
        step = round_up(step // 8, 128)  # Each slice's product is held beside the result.
        for start in range(0, len(x), step):
            y[start : start + step] = kernel(dense(x[start : start + step]), weight, bias, backend)
        return y

    return sliced
