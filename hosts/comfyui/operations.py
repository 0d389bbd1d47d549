"""The `operations` that ComfyUI builds a model from: its mixed-precision ones, with our layers."""

from __future__ import annotations

from functools import cache
from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.options import Options
from ...ops.tensor.layout import as_parameter, wrap
from ..lazy_weights import Delivery, Pending
from . import internals
from .linear import KitchenLinear, QuantizedLinear
from .storage import MovesParameters, QuantizedModule, parameter


def marker() -> torch.Tensor:
    """An empty `comfy_quant`. Without one, ComfyUI picks dtypes as it would for an unquantized model."""
    return torch.empty(0, dtype=torch.uint8)


def _drop_marker(state_dict: dict[str, Any], prefix: str) -> None:
    key = f"{prefix}comfy_quant"
    if key in state_dict and not state_dict[key].numel():
        del state_dict[key]


def _compute_dtype(asked: torch.dtype | None) -> torch.dtype:
    """Stock fixes one dtype for the whole model beforehand. Ours is the one that the model asks for."""
    dtype = asked or torch.float32
    return dtype if dtype.itemsize > 1 else torch.bfloat16


@cache
def _quantized_class(built: type, base: type, mixin: type) -> type:
    """`built` with `mixin` just above `base`, so that a model's own subclass of `base` keeps its methods."""
    quantized = type(mixin.__name__, (mixin, base), {})
    return quantized if built is base else type(built.__name__, (built, quantized), {})


def _mix_in(module: Any, base: Any, mixin: Any) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _quantized_class(module.__class__, base, mixin)


def _take_packed(module: Any, state_dict: dict[str, Any], prefix: str, *args: Any) -> Delivery:
    """Loads all but the module's weight, which is `Pending`."""
    delivery: Delivery = state_dict.pop(f"{prefix}weight").delivery
    state_dict.pop(f"{prefix}comfy_quant", None)
    module._parameters.pop("weight", None)
    torch.nn.Module._load_from_state_dict(module, state_dict, prefix, *args)
    delivery.fit(module.built_shape)
    return delivery


def _exact_because(layer: Any, options: Options, disabled: frozenset[str]) -> str:
    if internals.host_format(layer) in disabled:
        return "this device has no kernel for it"
    if options.matmul == "exact":
        return "matmul is exact"
    if internals.file_asks_full_precision(layer) and options.matmul != "fast":
        return "the file asks for full precision"
    return ""


def _linear_class(stock: type, options: Options, disabled: frozenset[str]) -> type:
    class Linear(MovesParameters, stock):  # type: ignore[valid-type,misc]
        is_missing = False

        def __init__(
            self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
        ) -> None:
            super().__init__(in_features, out_features, False, device, dtype)
            self.built_shape, self.options = (out_features, in_features), options
            self.factory_kwargs["dtype"] = _compute_dtype(dtype)
            if bias:
                self.bias = torch.nn.Parameter(torch.zeros(out_features, **self.factory_kwargs), requires_grad=False)

        def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
            _drop_marker(state_dict, prefix)
            weight = state_dict.get(f"{prefix}weight")
            if weight is None:
                # Stock would set None, and crash. CLIP-L files usually lack their projection, which still runs.
                if "weight" not in self._parameters:
                    zeros = torch.zeros(self.built_shape, **self.factory_kwargs)
                    self.weight, self.is_missing = parameter(zeros), True
                torch.nn.Module._load_from_state_dict(self, state_dict, prefix, *args)
            elif isinstance(weight, Pending) and weight.kept is None:
                self._pack(_take_packed(self, state_dict, prefix, *args))
            else:
                if isinstance(weight, Pending):
                    state_dict[f"{prefix}weight"] = weight.unpack()
                self._load_as_stock(state_dict, prefix, *args)

        def _load_as_stock(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
            # Stock loads this for NVFP4 alone.
            is_quantized = f"{prefix}comfy_quant" in state_dict
            smoothing = state_dict.pop(f"{prefix}pre_quant_scale", None) if is_quantized else None
            super()._load_from_state_dict(state_dict, prefix, *args)
            if isinstance(self.weight, QuantizedTensor):
                self.kept_exact_because = _exact_because(self, options, disabled)
                internals.set_full_precision(self, bool(self.kept_exact_because))
                self._become(KitchenLinear, smoothing)
                self.guard_weight()

        def _pack(self, delivery: Delivery) -> None:
            weight = delivery.weight.with_policy(options.matmul, options.activations)
            self.weight = as_parameter(wrap(weight, self.factory_kwargs["dtype"]))
            self._become(QuantizedLinear, delivery.pre_quant_scale)
            if delivery.low_rank is not None:
                self.keep_low_rank(*delivery.low_rank)
            self.guard_weight()

        def _become(self, mixin: type, smoothing: torch.Tensor | None) -> None:
            _mix_in(self, Linear, mixin)
            self.register_parameter("pre_quant_scale", None if smoothing is None else parameter(smoothing))

        def set_weight(self, weight: torch.Tensor, inplace_update: bool = False, **kwargs: Any) -> Any:
            # Hooks ask for an update in place, which stock refuses even for an unquantized layer.
            if not inplace_update:
                return super().set_weight(weight, inplace_update, **kwargs)
            if self.weight.is_pinned():  # It must stay at its address.
                return self.weight.data.copy_(weight)
            # The old one may be mapped read-only from the file, and the caller keeps the new one in a cache.
            return super().set_weight(weight.clone(), **kwargs)

    return Linear


class PackedEmbedding(MovesParameters, QuantizedModule):
    """Decodes only the rows that are looked up."""

    pre_quant_scale = None
    quant_format = None  # Newer hosts ask it of any quantized embedding.

    def forward_comfy_cast_weights(self, input: torch.Tensor, out_dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = out_dtype or self.weight.dtype
        weight, bias, stream = internals.fetch_weights(self, input, dtype)
        try:
            table = weight.to(dtype) if isinstance(weight, QuantizedTensor) else weight
            return F.embedding(input, table).to(dtype)
        finally:
            internals.release_weights(self, weight, bias, stream)

    def set_weight(self, weight: torch.Tensor, *args: Any, return_weight: bool = False, **kwargs: Any) -> Any:
        """It has no side branch, so a patched embedding is held as floats: rounding would bury the patch."""
        moved = self.weight.to(weight.device)
        if not torch.equal(weight, self.values(moved, weight.dtype)):
            moved = weight.to(moved.dtype)
        if return_weight:
            return moved
        self.weight = parameter(moved)
        return None


def _embedding_class(stock: type) -> type:
    class Embedding(stock):  # type: ignore[valid-type,misc]
        weight: Any

        def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
            _drop_marker(state_dict, prefix)
            weight, dtype = state_dict.get(f"{prefix}weight"), _compute_dtype(self.weight.dtype)
            if isinstance(weight, Pending) and weight.kept is None:
                self.built_shape = self.num_embeddings, self.embedding_dim
                if weight.delivery.is_plain and self.max_norm is None:
                    delivery = _take_packed(self, state_dict, prefix, *args)
                    self.weight = as_parameter(wrap(delivery.weight, dtype))
                    _mix_in(self, Embedding, PackedEmbedding)
                    return
                weight.delivery.fit(self.built_shape)
                state_dict[f"{prefix}weight"] = weight.unpack()
            super()._load_from_state_dict(state_dict, prefix, *args)
            if isinstance(self.weight, QuantizedTensor):
                self.weight = parameter(self.weight.to(dtype))

    return Embedding


def _experts_class(stock: type) -> type:
    class MoEExperts(MovesParameters, stock):  # type: ignore[valid-type,misc]
        bias: Any

        def __init__(self, *args: Any, dtype: Any = None, **kwargs: Any) -> None:
            super().__init__(*args, dtype=dtype, **kwargs)
            # In another dtype than its input's, ComfyUI would dequantize the whole bank as if it were one matrix.
            self.factory_kwargs["dtype"] = _compute_dtype(dtype)
            if self.bias is not None:
                self.bias = parameter(self.bias.to(self.factory_kwargs["dtype"]))

        def can_use_quantized_matmul(self, *args: Any, **kwargs: Any) -> bool:
            return False  # As in our linear layers, the `matmul` option decides.

    return MoEExperts


@cache
def _operations(options: Options, disabled: frozenset[str]) -> type:
    # ComfyUI's integer formats are loaded by its own code, which these classes inherit.
    exact = options.matmul == "exact"
    stock: Any = comfy.ops.mixed_precision_ops({}, torch.bfloat16, full_precision_mm=exact, disabled=disabled)
    classes = {"Linear": _linear_class(stock.Linear, options, disabled), "Embedding": _embedding_class(stock.Embedding)}
    if hasattr(stock, "MoEExperts"):
        classes["MoEExperts"] = _experts_class(stock.MoEExperts)
    return type("Operations", (stock,), classes)


def operations(options: Options, device: torch.device) -> type:
    return _operations(options, internals.disabled_formats(device))
