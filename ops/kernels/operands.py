"""What the GPU kernels share: the backend around a GEMM, activation scales, padding and alignment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F

from ..formats import CODE_MAX, FP8_DTYPES
from ..packed import PackedWeight
from ..swizzle import round_up

E4M3 = torch.float8_e4m3fn
E4M3_MAX = CODE_MAX["e4m3"]
E2M1_MAX = CODE_MAX["e2m1"]
SMALLEST_INPUT_PEAK = 2.0**-80  # Stands in for zero, so that a scale and its inverse both stay normal float32 numbers.
ALIGNMENT = 16  # Of addresses in bytes, and of K and N in elements: cuBLASLt demands it, and Triton recompiles without.
MOST_ELEMENTS = 2**31 - 1

Shape = tuple[int, int]
Pair = tuple[torch.Tensor, torch.Tensor]


class Backend(Protocol):
    """The memory-bound work around a GEMM. `triton_backend` and `torch_backend` both provide it.

    Inputs are `dense`. Scales are float32 and 2-D: [1, 1] for a tensor, [M, 1] for its rows. `shape` is that of the
    codes, which are zero beyond the input's own.
    """

    def dequantize(self, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        """The same bits as `decode`."""

    def expand(self, weight: PackedWeight) -> Pair:
        """The weight as [N, K] e4m3 bytes and a scale for each row."""

    def quantize_fp8(self, x: torch.Tensor, scale: torch.Tensor | None, shape: Shape, clamp: bool) -> Pair:
        """e4m3 codes and their scale. Without a scale, each row gets its own. `clamp`: `x` may exceed the scale."""

    def quantize_mxfp8(self, x: torch.Tensor, gain: torch.Tensor, shape: Shape) -> Pair:
        """e4m3 codes and swizzled e8m0 bytes for `x * gain`."""

    def quantize_nvfp4(self, x: torch.Tensor, scale: torch.Tensor, shape: Shape) -> Pair:
        """Packed e2m1 codes and swizzled e4m3 bytes for `x / scale`."""

    def rescale(
        self, y: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        """`y * rows * columns + bias` in `y`'s own memory, as a dtype of the same width. `columns` is [1, N]."""


Kernel = Callable[[torch.Tensor, PackedWeight, torch.Tensor | None, Backend], torch.Tensor]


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


def peak_scale(x: torch.Tensor, largest_code: float, per_token: bool) -> torch.Tensor:
    """The scale that maps the largest magnitude to the largest code. It stays on the device: nothing waits for it."""
    peak = torch.linalg.vector_norm(x, torch.inf, dim=1 if per_token else None, keepdim=True)
    return peak.float().clamp_min_(SMALLEST_INPUT_PEAK).mul_(1 / largest_code)


def static_scale(weight: PackedWeight) -> torch.Tensor:
    if weight.input_scale is None:
        return weight.scale.new_ones((1, 1))
    return weight.input_scale.reshape(1, 1).clamp_min(SMALLEST_INPUT_PEAK)


def is_per_token(weight: PackedWeight) -> bool:
    """`auto` scales each token only where that is free: the weight's own scales already need an epilogue."""
    mode = weight.scheme.activations
    return mode == "per-token" or (mode == "auto" and weight.scale.numel() > 1)


def fp8_activations(x: torch.Tensor, weight: PackedWeight, shape: Shape, backend: Backend) -> Pair:
    if weight.scheme.activations == "static":
        return backend.quantize_fp8(x, static_scale(weight), shape, True)
    scale = None if is_per_token(weight) else peak_scale(x, E4M3_MAX, per_token=False)
    return backend.quantize_fp8(x, scale, shape, False)


def in_slices(kernel: Kernel) -> Kernel:
    """Keeps each call of a kernel that is not ours under 2^31 elements, since its offsets may have 32 bits."""

    def sliced(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
        step = max(1, MOST_ELEMENTS // round_up(max(weight.scheme.shape), 256) // 128) * 128
        if len(x) <= step:
            return kernel(x, weight, bias, backend)
        y = x.new_empty((len(x), weight.scheme.shape[0]))
        step = round_up(step // 8, 128)  # Each slice's product is held beside the result.
        for start in range(0, len(x), step):
            y[start : start + step] = kernel(x[start : start + step], weight, bias, backend)
        return y

    return sliced
