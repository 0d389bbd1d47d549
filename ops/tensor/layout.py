"""Our comfy-kitchen layout, of which each format gets a subclass. `ops/packed.py` describes the tensors."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedLayout, QuantizedTensor, register_layout_class

from ..formats import CODE_TYPES, FORMATS, Format
from ..packed import PackedWeight
from ..quantize import quantize, requantize
from ..scheme import Scheme
from . import NAMESPACE
from .custom_ops import dequantize_op
from .handlers import register_handlers
from .kitchen import requantize_kitchen
from .writes import GuardedTensor

_SEED_BYTES = 4096


@dataclass(frozen=True)
class PackedParams(BaseLayoutParams):
    """All that a layer's behaviour depends on, since ComfyUI rebuilds weights from their params alone."""

    scale: torch.Tensor
    orig_dtype: torch.dtype
    orig_shape: tuple[int, ...]  # Of this view: see `swapped`. Leading axes are broadcast.
    scheme: Scheme
    block_scale: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None
    swapped: bool = False  # Not named `transposed`, which makes kitchen assume two axes.

    def _tensor_fields(self) -> list[str]:
        return [name for name in ("scale", "block_scale", "input_scale") if getattr(self, name) is not None]

    @classmethod
    def of(cls, weight: PackedWeight, dtype: torch.dtype) -> PackedParams:
        return cls(weight.scale, dtype, weight.scheme.shape, weight.scheme, weight.block_scale, weight.input_scale)

    def packed(self, qdata: torch.Tensor) -> PackedWeight:
        scheme = self.scheme
        if qdata.shape != scheme.format.code_shape(scheme.shape):
            raise RuntimeError(
                f"A {scheme.shape[0]}x{scheme.shape[1]} {scheme.variant} weight has been given codes of shape "
                f"{tuple(qdata.shape)}, which its scales do not cover. ComfyUI or another node pack has joined or cut "
                "quantized weights as if they were plain ones. Update quantloader, and report this if it remains."
            )
        return PackedWeight(self.scheme, qdata, self.scale, self.block_scale, self.input_scale)


class PackedLayout(QuantizedLayout):
    Params = PackedParams
    FORMAT: Format

    @classmethod
    def quantize(
        cls, tensor: torch.Tensor, like: PackedWeight | None = None, stochastic_rounding: int | None = None, **_: Any
    ) -> tuple[torch.Tensor, PackedParams]:
        if like is None:
            weight = quantize(tensor, next(iter(cls.FORMAT.variants)))
        else:
            weight = requantize(tensor, like, seed=stochastic_rounding or 0)
        return weight.qdata, PackedParams.of(weight, tensor.dtype)

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, Any]:
        return {"like": qtensor._params.packed(qtensor._qdata)}

    @classmethod
    def dequantize(cls, qdata: torch.Tensor, params: PackedParams) -> torch.Tensor:
        weight = params.packed(qdata)
        values = dequantize_op(params.orig_dtype, weight.scheme.text, weight.qdata, weight.scale, weight.block_scale)
        if params.swapped:
            values = values.t()
        return values if len(params.orig_shape) == 2 else values.expand(params.orig_shape)

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[torch.Tensor, ...]:
        params = qtensor._params
        return qtensor._qdata, *(getattr(params, name) for name in params._tensor_fields())

    @classmethod
    def get_logical_shape_from_storage(cls, storage_shape: tuple[int, ...]) -> tuple[int, ...]:
        return cls.FORMAT.value_shape(storage_shape)

    @classmethod
    def state_dict_tensors(cls, qdata: torch.Tensor, params: PackedParams) -> dict[str, torch.Tensor]:
        """By the suffixes that ComfyUI gives them. e8m0 stays bytes: its dynamic VRAM reader knows no such dtype."""
        scales = []
        if params.block_scale is not None:
            scales.append(cls._typed(params.block_scale, CODE_TYPES[cls.FORMAT.scale_codes].dtype))
        if cls.FORMAT.stores_float_scale:
            scales.append(cls._scalar_if_single(params.scale))
        codes = cls._typed(qdata, params.scheme.code_type.dtype)
        return dict(zip(("", "_scale", "_scale_2"), (codes, *scales), strict=False))

    @staticmethod
    def _typed(data: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
        """ComfyUI measures a layer by its state dict, also on devices that reject FP8. It saves from the CPU."""
        return data.view(dtype) if dtype is not None and data.device.type in ("cpu", "cuda", "meta") else data

    @staticmethod
    def _scalar_if_single(scale: torch.Tensor) -> torch.Tensor:
        return scale.reshape(()) if scale.numel() == 1 else scale


for _format in FORMATS.values():
    _layout = type(f"{_format.name.upper()}Layout", (PackedLayout,), {"FORMAT": _format})
    register_layout_class(f"{NAMESPACE}.{_format.name}", _layout)
register_handlers(PackedLayout)


def wrap(weight: PackedWeight, dtype: torch.dtype) -> QuantizedTensor:
    return QuantizedTensor(weight.qdata, f"{NAMESPACE}.{weight.scheme.format_name}", PackedParams.of(weight, dtype))


def unwrap(tensor: QuantizedTensor) -> PackedWeight:
    return tensor._params.packed(tensor._qdata)


def is_packed(tensor: object) -> bool:
    """Whether this is a `QuantizedTensor` in one of our layouts."""
    return isinstance(getattr(tensor, "_params", None), PackedParams)


def as_parameter(tensor: QuantizedTensor) -> QuantizedTensor:
    """Marks the tensor itself as a parameter, in any layout. From then on a write to it works or raises.

    `nn.Parameter(tensor)` would copy every scale, and raise if it was made on the other side of `inference_mode`.
    """
    if not isinstance(tensor, GuardedTensor):
        GuardedTensor.adopt(tensor)
    tensor._is_param = True
    return tensor


def _rounding_seed(qdata: torch.Tensor) -> int:
    """From the weight's own codes, since each host has other names for a layer. All then round it alike."""
    codes = qdata.reshape(-1).view(torch.uint8)
    sample = codes[:: max(1, len(codes) // _SEED_BYTES)].cpu().contiguous()
    return zlib.crc32(sample.numpy().data) + 1


def _unsmooth(values: torch.Tensor, pre_quant_scale: torch.Tensor | None) -> torch.Tensor:
    if pre_quant_scale is None:
        return values
    smoothing = pre_quant_scale.to(values.device, torch.float32)
    return torch.where(smoothing == 0, 0, values / smoothing)  # No input reaches a column with a zero here.


def merge_into(values: torch.Tensor, weight: PackedWeight, pre_quant_scale: torch.Tensor | None = None) -> PackedWeight:
    """Rounds values / pre_quant_scale to the grid of `weight`. `values` is its [N, K] floats, with patches added.

    Rounding is stochastic: the old values sit on that grid, so rounding to nearest would erase a small LoRA.
    """
    return requantize(_unsmooth(values, pre_quant_scale), weight, seed=_rounding_seed(weight.qdata))


def merge_into_tensor(
    values: torch.Tensor, weight: QuantizedTensor, pre_quant_scale: torch.Tensor | None = None
) -> QuantizedTensor:
    """`merge_into` for a weight in any layout."""
    if is_packed(weight):
        return wrap(merge_into(values, unwrap(weight), pre_quant_scale), weight.dtype)
    return requantize_kitchen(_unsmooth(values, pre_quant_scale), weight, _rounding_seed(weight._qdata))
