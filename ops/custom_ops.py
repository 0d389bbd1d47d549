"""The `torch.library` ops. They take plain tensors, and torch.compile treats them as opaque."""

from itertools import count

import torch

from .adapters.branch_call import BranchCall
from .packed import PackedWeight
from .routing import routes
from .routing.timing import sample_tokens
from .scheme import Scheme
from .sharing import held_for

# A pip copy and a custom_nodes copy of the pack can share a process; each registers under a name of its own.
NAMESPACE = next(
    name for name in (f"quantloader{copy or ''}" for copy in count()) if not hasattr(getattr(torch.ops, name), "linear")
)

_WEIGHT = "str scheme, Tensor qdata, Tensor scale, Tensor? block_scale"
_PATCHES = ", ".join(f"Tensor? {name}=None" for name in ("smoothing", "down", "up", "gains", "step"))


def _linear(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    scheme: str,
    qdata: torch.Tensor,
    scale: torch.Tensor,
    block_scale: torch.Tensor | None,
    input_scale: torch.Tensor | None,
    smoothing: torch.Tensor | None = None,
    down: torch.Tensor | None = None,
    up: torch.Tensor | None = None,
    gains: torch.Tensor | None = None,
    step: torch.Tensor | None = None,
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
    branch = None if down is None or up is None or gains is None else BranchCall(down, up, gains, step, smoothing)
    y = routes.linear(
        x if x.dim() == 2 else x.reshape(-1, inputs),
        weight,
        bias,
        sample_tokens=sample_tokens(x.shape),
        smoothing=smoothing,
        branch=branch,
        held=held_for(x),
    )
    return y if x.dim() == 2 else y.view(*x.shape[:-1], outputs)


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
_LINEAR = f"(Tensor x, Tensor? bias, {_WEIGHT}, Tensor? input_scale, {_PATCHES}) -> Tensor"
_library.define(f"linear{_LINEAR}")
# A branch keeps what its first call prepared, which must not land in the memory pool of a compiler's CUDA graph.
_NO_CUDA_GRAPH = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_library.define(f"linear_with_branch{_LINEAR}", tags=_NO_CUDA_GRAPH)
# This one takes a `QuantizedTensor`, whose handler in `layer_call.py` is its only implementation.
_library.define(f"layer(Tensor x, Tensor weight, Tensor? bias, {_PATCHES}) -> Tensor")
_library.define(f"dequantize(ScalarType dtype, {_WEIGHT}) -> Tensor")
for _name in ("linear", "linear_with_branch"):
    _library.impl(_name, _linear, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{_name}", _linear_shape, lib=_library)
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake(f"{NAMESPACE}::dequantize", _dequantize_shape, lib=_library)

linear_op = getattr(torch.ops, NAMESPACE).linear.default
linear_with_branch_op = getattr(torch.ops, NAMESPACE).linear_with_branch.default
layer_op = getattr(torch.ops, NAMESPACE).layer.default
dequantize_op = getattr(torch.ops, NAMESPACE).dequantize.default
