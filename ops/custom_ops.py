"""The `torch.library` ops. They take plain tensors, and torch.compile treats them as opaque."""

from itertools import count

import torch

from .packed import PackedWeight
from .routing import routes
from .scheme import Scheme

# A pip copy and a custom_nodes copy of the pack can share a process; each registers under a name of its own.
NAMESPACE = next(
    name for name in (f"quantloader{copy or ''}" for copy in count()) if not hasattr(getattr(torch.ops, name), "linear")
)

_WEIGHT = "str scheme, Tensor qdata, Tensor scale, Tensor? block_scale"


def _linear(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    scheme: str,
    qdata: torch.Tensor,
    scale: torch.Tensor,
    block_scale: torch.Tensor | None,
    input_scale: torch.Tensor | None,
) -> torch.Tensor:
    weight = PackedWeight(Scheme.from_text(scheme), qdata, scale, block_scale, input_scale)
    outputs, inputs = weight.scheme.shape
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise RuntimeError(f"An input of shape {tuple(x.shape)} does not fit a {outputs}x{inputs} quantized weight.")
    if not x.is_floating_point() or x.element_size() == 1:
        raise RuntimeError(f"A quantized linear layer needs a 16-, 32- or 64-bit float input, not {x.dtype}.")
    if x.device != qdata.device:
        raise RuntimeError(f"The input is on {x.device}, but the quantized weight is on {qdata.device}.")
    if x.numel() == 0:
        return x.new_empty((*x.shape[:-1], outputs))
    if bias is not None and bias.dtype != x.dtype:
        bias = bias.to(x.dtype)
    if x.dim() == 2:
        return routes.linear(x, weight, bias)
    return routes.linear(x.reshape(-1, inputs), weight, bias).view(*x.shape[:-1], outputs)


def _linear_shape(x: torch.Tensor, bias: torch.Tensor | None, scheme: str, *_: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], Scheme.from_text(scheme).shape[0]))


def _dequantize(
    dtype: torch.dtype, scheme: str, qdata: torch.Tensor, scale: torch.Tensor, block_scale: torch.Tensor | None
) -> torch.Tensor:
    return routes.dequantize(PackedWeight(Scheme.from_text(scheme), qdata, scale, block_scale), dtype)


def _dequantize_shape(dtype: torch.dtype, scheme: str, qdata: torch.Tensor, *_: object) -> torch.Tensor:
    return qdata.new_empty(Scheme.from_text(scheme).shape, dtype=dtype)


# Not `torch.library.custom_op`: its Python autograd layer costs more per call than all the rest of our dispatch.
# Gradients still flow, since autograd records the aten op before a layout's handler sees it.
_library = torch.library.Library(NAMESPACE, "DEF")
_library.define(f"linear(Tensor x, Tensor? bias, {_WEIGHT}, Tensor? input_scale) -> Tensor")
_library.define(f"dequantize(ScalarType dtype, {_WEIGHT}) -> Tensor")
_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake(f"{NAMESPACE}::linear", _linear_shape, lib=_library)
torch.library.register_fake(f"{NAMESPACE}::dequantize", _dequantize_shape, lib=_library)

linear_op = getattr(torch.ops, NAMESPACE).linear.default
dequantize_op = getattr(torch.ops, NAMESPACE).dequantize.default
