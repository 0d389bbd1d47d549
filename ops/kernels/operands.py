"""What the GPU kernels share: padding, alignment, constants, and inputs that are too long for one call."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from comfy_kitchen.float_utils import roundup

from .. import devices
from ..formats import FP8_DTYPES, Shape
from ..packed import PackedWeight

E4M3 = torch.float8_e4m3fn
ALIGNMENT = 16  # Of addresses in bytes, and of K and N in elements: cuBLASLt demands it, and Triton recompiles without.
MOST_ELEMENTS = 2**31 - 1  # A vendor's kernel may count in 32 bits.

# Each list grows by doubling. A smaller buffer is never freed, since a CUDA graph may hold its address.
constants: defaultdict[tuple[float, torch.dtype, torch.device], list[torch.Tensor]] = defaultdict(list)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and aligned. Hosts hand out weights, scales and biases as views into larger buffers."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def padded(matrix: torch.Tensor, shape: Shape) -> torch.Tensor:
    rows, columns = matrix.shape
    if (rows, columns) == shape:
        return aligned(matrix)
    return aligned(F.pad(matrix, (0, shape[1] - columns, 0, shape[0] - rows)))


def padded_bias(bias: torch.Tensor | None, outputs: int) -> torch.Tensor | None:
    if bias is None:
        return None
    return aligned(bias) if len(bias) == outputs else F.pad(bias, (0, outputs - len(bias)))


def cropped(y: torch.Tensor, tokens: int, outputs: int) -> torch.Tensor:
    return y if y.shape == (tokens, outputs) else y[:tokens, :outputs].contiguous()


def constant(value: float, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.full` for a tensor that is only read. It saves a launch, which costs an image model about 1%."""
    buffers, size = constants[value, dtype, device], math.prod(shape)
    if not buffers or len(buffers[-1]) < size:
        if devices.is_capturing(device):
            return torch.full(shape, value, dtype=dtype, device=device)
        with devices.lasting_allocations():
            buffers.append(torch.full((1 << (size - 1).bit_length(),), value, dtype=dtype, device=device))
    return buffers[-1][:size].view(shape)


def fp8_codes(weight: PackedWeight, k_multiple: int = ALIGNMENT) -> torch.Tensor:
    """The codes as a GEMM takes them. Only a weight of an unaligned shape is copied, for the length of the call."""
    outputs, inputs = weight.qdata.shape
    shape = roundup(outputs, ALIGNMENT), roundup(inputs, k_multiple)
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


def in_slices(
    multiply: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, outputs: int, most_values: int | None = None
) -> torch.Tensor:
    """`multiply(x)`, [M, outputs], by slices of tokens if the input or the result has more than `most_values`."""
    width, most_values = roundup(max(x.shape[1], outputs), 256), most_values or MOST_ELEMENTS
    if len(x) * width <= most_values:
        return multiply(x)
    y = x.new_empty((len(x), outputs))
    slice_values = min(most_values, MOST_ELEMENTS // 8)  # Each product is held beside the result.
    step = roundup(max(1, slice_values // width), 128)
    for start in range(0, len(x), step):
        y[start : start + step] = multiply(x[start : start + step])
    return y
