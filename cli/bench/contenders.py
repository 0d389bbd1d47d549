"""The ways to run one quantized linear layer that `quantloader bench` compares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

from ...ops.formats import FP8_DTYPES, MXFP8, NVFP4
from ...ops.linear import linear
from ...ops.lora.adapter import Adapter
from ...ops.lora.forms import LowRank
from ...ops.lora.side_branch import SideBranch
from ...ops.packed import PackedWeight
from ...ops.quantize import requantize
from ...ops.select import selector
from ...ops.tensor.layout import wrap
from ..flags import long_name
from ..stock import has_gemm, kitchen_tensor, stock_linear, stock_reads

Linear = Callable[[torch.Tensor], torch.Tensor]

_WEIGHT_ONLY = "dequantize, then matmul"


@dataclass(frozen=True)
class Layer:
    weight: torch.Tensor
    bias: torch.Tensor
    packed: PackedWeight
    lora: LowRank | None = None  # Neither weight holds it.

    def patched(self, weight: torch.Tensor) -> torch.Tensor:
        """In float32."""
        if self.lora is None:
            return weight.float()
        return torch.addmm(weight.float(), self.lora.up.float(), self.lora.down.float())

    def merged(self) -> Layer:
        """With the LoRA rounded into both weights, as ComfyUI does once before it samples."""
        if self.lora is None:
            return self
        values = self.patched(selector.dequantize(self.packed, torch.float32))
        home = values.device if values.is_cuda else "cpu"  # Others may have no FP8 dtypes.
        packed = requantize(values.to(home), self.packed.to(home), seed=1).to(values.device)
        weight = self.patched(self.weight).to(self.weight.dtype)
        return Layer(weight, self.bias, replace(packed, input_scale=self.packed.input_scale))


def _ours(layer: Layer) -> tuple[Linear, str]:
    weight, branch = wrap(layer.packed, layer.weight.dtype), None
    if layer.lora is not None:
        branch = SideBranch.of([Adapter(layer.lora)], layer.packed.scheme.shape, weight.device, weight.dtype)
    return lambda x: linear(x, weight, layer.bias, branch=branch), ""  # Its kernel is counted, not assumed.


def _unquantized(layer: Layer) -> tuple[Linear, str]:
    return lambda x: F.linear(x, layer.weight, layer.bias), f"{long_name(layer.weight.dtype)} matmul"


def _dequantize(layer: Layer) -> tuple[Linear, str]:
    packed, scheme = layer.packed, layer.packed.scheme
    if stock_reads(scheme.variant):
        weight = kitchen_tensor(packed, layer.weight.dtype)
        return lambda x: F.linear(x, weight.dequantize(), layer.bias), "kitchen's dequantizer, then matmul"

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
    way = "quantized activations" if has_gemm(layer.packed) else _WEIGHT_ONLY
    return stock_linear(layer.packed, layer.bias), way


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
    if scheme.format is MXFP8:
        return MXTensor.to_mx(layer.weight, torch.float8_e4m3fn, scaling_mode=ScaleCalculationMode.RCEIL)
    if scheme.format is NVFP4:
        return NVFP4Tensor.to_nvfp4(layer.weight, per_tensor_scale=packed.scale.reshape(()))
    whole_axes = {"fp8-tensor": ao.PerTensor(), "fp8-channel": ao.PerRow()}
    granularity = whole_axes.get(scheme.variant) or ao.PerBlock(list(scheme.block))
    return ao.Float8Tensor.from_hp(layer.weight, granularity=granularity)


def _torchao(layer: Layer) -> tuple[Linear, str]:
    """torchao quantizes the float weight itself, and runs uncompiled like the others."""
    format = layer.packed.scheme.variant
    if not has_gemm(layer.packed) or format == "fp8-block":  # It has no GEMM for 1x64 blocks.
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
    return contender != "kitchen" or stock_reads(format)
