"""A quantized layer as stock ComfyUI runs it, through comfy-kitchen alone. `bench` and `doctor` compare with this."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from logging.handlers import BufferingHandler

import torch
import torch.nn.functional as F
from comfy_kitchen.registry import registry
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

from ..ops import devices
from ..ops.formats import FP8, MXFP8, PER_TENSOR, VARIANTS
from ..ops.packed import PackedWeight
from ..ops.scheme import Scheme
from ..ops.select.reasons import error_text


def stock_reads(format: str) -> bool:
    return format in VARIANTS and VARIANTS[format].variants[format] == PER_TENSOR


@contextmanager
def comfyui_backends() -> Iterator[None]:
    """ComfyUI switches kitchen's Triton kernels off, and its CUDA ones too below CUDA 13."""
    unused = ["triton"]
    if devices.release(torch.version.cuda or "") < (13,):
        unused.append("cuda")
    with ExitStack() as stack:
        for name in filter(registry.is_available, unused):
            registry.disable(name)
            stack.callback(registry.enable, name)
        yield


def has_gemm(packed: PackedWeight) -> bool:
    """Whether ComfyUI quantizes this layer's input. It does on a GPU with tensor cores for the format."""
    gpu, format = devices.identify(packed.qdata.device), packed.scheme.format
    if format is FP8:
        return bool(gpu.family)
    if format is MXFP8 and devices.release(gpu.torch) < (2, 10):
        return False
    return gpu.family.startswith("blackwell")


def calibrated_scale(peak: float, scheme: Scheme, device: torch.device) -> torch.Tensor | None:
    """The `input_scale` that a producer stores for inputs with this peak, if the format has one."""
    if not scheme.format.stores_float_scale:
        return None
    return torch.tensor(peak / scheme.format.largest_value, dtype=torch.float32, device=device)


def kitchen_tensor(packed: PackedWeight, dtype: torch.dtype) -> QuantizedTensor:
    """Our own codes and scales, in kitchen's layout."""
    scheme, name = packed.scheme, packed.scheme.format.kitchen_layout
    qdata = packed.qdata.view(scheme.code_type.dtype or torch.uint8)
    if packed.block_scale is None:
        scales = {"scale": packed.scale.reshape(())}
    elif scheme.format.stores_float_scale:
        scales = {"scale": packed.scale.reshape(()), "block_scale": packed.block_scale.view(torch.float8_e4m3fn)}
    else:
        scales = {"scale": packed.block_scale.view(torch.float8_e8m0fnu)}
    params = get_layout_class(name).Params(orig_dtype=dtype, orig_shape=scheme.shape, **scales)
    return QuantizedTensor(qdata, name, params)


def stock_linear(packed: PackedWeight, bias: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """As ComfyUI's mixed-precision Linear calls kitchen. Run it within `comfyui_backends`."""
    weight = kitchen_tensor(packed, bias.dtype)
    if not has_gemm(packed):
        return lambda x: F.linear(x, weight.dequantize(), bias)
    layout, scale = packed.scheme.format.kitchen_layout, packed.input_scale
    if scale is None and packed.scheme.format is FP8:
        scale = packed.scale.new_ones(())
    return lambda x: F.linear(QuantizedTensor.from_float(x, layout, scale=scale), weight, bias)


def warm_stock_call(
    weight: PackedWeight, bias: torch.Tensor, x: torch.Tensor
) -> tuple[Callable[[], torch.Tensor] | None, str]:
    """Stock's call, run once, or None if it fails. With it, what went wrong."""
    log, warnings = logging.getLogger("comfy_kitchen"), BufferingHandler(capacity=100)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)  # When its GEMM raises, kitchen warns and dequantizes.
    try:
        call = partial(stock_linear(weight, bias), x)
        call()
    except Exception as error:
        devices.synchronize(x.device)  # Raises if the GPU is lost.
        return None, f"stock's way failed with {error_text(error)}"
    finally:
        log.removeHandler(warnings)
    return call, f"stock's way warned: {warnings.buffer[0].getMessage()}" if warnings.buffer else ""
