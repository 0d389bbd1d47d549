"""The ways to run one quantized linear layer that `quantloader bench` compares."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import comfy_kitchen as ck
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

from ...ops.formats import FP8_DTYPES
from ...ops.layouts import wrap
from ...ops.packed import PackedWeight

Linear = Callable[[torch.Tensor], torch.Tensor]

_KITCHEN_LAYOUTS = {
    "fp8-tensor": "TensorCoreFP8Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
}
_WEIGHT_ONLY = "dequantize, then matmul"


@dataclass(frozen=True)
class Layer:
    weight: torch.Tensor
    bias: torch.Tensor
    packed: PackedWeight


def _has_gemm(packed: PackedWeight) -> bool:
    """Whether this is an NVIDIA card with tensor cores for the format, which is what the peers go by."""
    device = packed.qdata.device
    if device.type != "cuda" or torch.version.cuda is None:
        return False
    return torch.cuda.get_device_capability(device) >= ((8, 9) if packed.scheme.layout == "fp8" else (10, 0))


def _comfyui_backends() -> AbstractContextManager[Any]:
    """ComfyUI leaves kitchen its eager code alone when torch was built for a CUDA before 13."""
    is_old = torch.version.cuda is not None and int(torch.version.cuda.split(".")[0]) < 13
    return ck.use_backend("eager") if is_old else nullcontext()


def _kitchen_tensor(layer: Layer) -> QuantizedTensor:
    """Our own codes and scales, in kitchen's layout."""
    packed, scheme = layer.packed, layer.packed.scheme
    name = _KITCHEN_LAYOUTS[scheme.format]
    qdata = packed.qdata if scheme.codes == "e2m1" else packed.qdata.view(FP8_DTYPES[scheme.codes])
    if packed.block_scale is None:
        scales = {"scale": packed.scale.reshape(())}
    elif scheme.layout == "mxfp8":
        scales = {"scale": packed.block_scale.view(torch.float8_e8m0fnu)}
    else:
        scales = {"scale": packed.scale.reshape(()), "block_scale": packed.block_scale.view(torch.float8_e4m3fn)}
    params = get_layout_class(name).Params(orig_dtype=layer.weight.dtype, orig_shape=scheme.shape, **scales)
    return QuantizedTensor(qdata, name, params)


def _ours(layer: Layer) -> tuple[Linear, str]:
    weight = wrap(layer.packed, layer.weight.dtype)
    return lambda x: F.linear(x, weight, layer.bias), ""  # Its route is counted, not assumed.


def _unquantized(layer: Layer) -> tuple[Linear, str]:
    return lambda x: F.linear(x, layer.weight, layer.bias), f"{str(layer.weight.dtype).removeprefix('torch.')} matmul"


def _dequantize(layer: Layer) -> tuple[Linear, str]:
    packed, scheme = layer.packed, layer.packed.scheme
    if scheme.format in _KITCHEN_LAYOUTS:
        weight = _kitchen_tensor(layer)

        def through_kitchen(x: torch.Tensor) -> torch.Tensor:
            with _comfyui_backends():
                return F.linear(x, weight.dequantize(), layer.bias)

        return through_kitchen, "kitchen's dequantizer, then matmul"

    # Musubi Tuner's rule: cast the whole weight, then multiply it by scales that are broadcast over each block.
    (grid_rows, grid_columns), (rows, columns) = scheme.grid, scheme.block_shape
    outputs, inputs = scheme.shape
    codes = F.pad(packed.qdata, (0, grid_columns * columns - inputs, 0, grid_rows * rows - outputs))
    blocks = codes.view(FP8_DTYPES[scheme.codes]).view(grid_rows, rows, grid_columns, columns)
    scale = packed.scale.to(layer.weight.dtype)[:, None, :, None]

    def broadcast(x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, (blocks.to(x.dtype) * scale).view(codes.shape)[:outputs, :inputs], layer.bias)

    return broadcast, "cast and scale, then matmul"


def _kitchen(layer: Layer) -> tuple[Linear, str]:
    """As ComfyUI's mixed-precision Linear calls it for a file with no `input_scale`."""
    weight, has_gemm = _kitchen_tensor(layer), _has_gemm(layer.packed)
    scale = torch.ones((), device=weight.device) if layer.packed.scheme.layout == "fp8" else None

    def run(x: torch.Tensor) -> torch.Tensor:
        with _comfyui_backends():
            source = QuantizedTensor.from_float(x, weight._layout_cls, scale=scale) if has_gemm else x
            return F.linear(source, weight, layer.bias)

    return run, "quantized activations" if has_gemm else _WEIGHT_ONLY


def _torchao_gemm_config(format: str) -> Any:
    from torchao import quantization as ao
    from torchao.prototype import mx_formats

    if format == "mxfp8":
        return mx_formats.MXDynamicActivationMXWeightConfig()
    if format == "nvfp4":
        return mx_formats.NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=find_spec("mslk") is not None)
    granularity = ao.PerTensor() if format == "fp8-tensor" else ao.PerRow()
    if format == "fp8-tile":
        granularity = [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
    return ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity, set_inductor_config=False)


def _torchao_weight_only(layer: Layer) -> Any:
    from torchao import quantization as ao
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    packed, scheme = layer.packed, layer.packed.scheme
    if scheme.layout == "mxfp8":
        return MXTensor.to_mx(layer.weight, torch.float8_e4m3fn, scaling_mode=ScaleCalculationMode.RCEIL)
    if scheme.layout == "nvfp4":
        return NVFP4Tensor.to_nvfp4(layer.weight, per_tensor_scale=packed.scale.reshape(()))
    whole_axes = {"fp8-tensor": ao.PerTensor(), "fp8-channel": ao.PerRow()}
    granularity = whole_axes.get(scheme.format) or ao.PerBlock(list(scheme.block))
    return ao.Float8Tensor.from_hp(layer.weight, granularity=granularity)


def _torchao(layer: Layer) -> tuple[Linear, str]:
    """torchao quantizes the float weight itself, and runs uncompiled like the others."""
    format = layer.packed.scheme.format
    if not _has_gemm(layer.packed) or format == "fp8-block":  # It has no GEMM for 1x64 blocks.
        weight = _torchao_weight_only(layer)
        if format == "mxfp8":  # Its F.linear refuses an MXFP8 weight with a float input.
            return lambda x: F.linear(x, weight.dequantize(x.dtype), layer.bias), _WEIGHT_ONLY
        return lambda x: F.linear(x, weight, layer.bias), _WEIGHT_ONLY

    from torchao.quantization import quantize_

    outputs, inputs = layer.weight.shape
    module = torch.nn.Linear(inputs, outputs, device="meta")
    module.weight, module.bias = (torch.nn.Parameter(t, requires_grad=False) for t in (layer.weight, layer.bias))
    quantize_(module, _torchao_gemm_config(format))
    if type(module.weight) is torch.nn.Parameter:
        raise RuntimeError("torchao left a layer of this shape unquantized")
    return module, "quantized activations"


# Each gives the layer as a function, and how it runs in words.
CONTENDERS: dict[str, Callable[[Layer], tuple[Linear, str]]] = {
    "ours": _ours,
    "unquantized": _unquantized,
    "dequantize": _dequantize,
    "kitchen": _kitchen,
    "torchao": _torchao,
}


def installed() -> list[str]:
    return [name for name in CONTENDERS if name != "torchao" or find_spec("torchao") is not None]


def reads(contender: str, format: str) -> bool:
    return contender != "kitchen" or format in _KITCHEN_LAYOUTS
