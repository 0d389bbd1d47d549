"""The `operations` that ComfyUI builds a model from: its mixed-precision ones, which here take a `LazyWeight`."""

from __future__ import annotations

from functools import cache
from typing import Any

import comfy.ops
import torch

from ...loaders.checkpoint import KitchenLayerSpec
from ...loaders.corrections import SMOOTHING
from ...loaders.kitchen_formats import kitchen_format
from ...loaders.options import Options
from ...loaders.save import declaration_tensor
from ...ops.packed import PackedWeight
from ...ops.tensor.kitchen import make_exact
from ...ops.tensor.layout import as_parameter, wrap
from ..layer import fit_weight, shape_error
from . import internals
from .lazy_weights import PACKED, LazyWeight
from .linear import InputQuantizingLinear, KitchenLinear, QuantizedEmbedding, QuantizedLinear
from .storage import MovesParameters, parameter

StateDict = dict[str, Any]


def marker() -> torch.Tensor:
    """An empty `comfy_quant`. Without one, ComfyUI picks dtypes as it would for an unquantized model."""
    return torch.empty(0, dtype=torch.uint8)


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


def _find_packed(state_dict: StateDict, prefix: str) -> LazyWeight | None:
    """The module's weight, if it can stay packed. Otherwise `state_dict` is left with floats for stock's code."""
    if f"{prefix}comfy_quant" in state_dict and not state_dict[f"{prefix}comfy_quant"].numel():
        del state_dict[f"{prefix}comfy_quant"]
    weight = state_dict.get(f"{prefix}weight")
    if not isinstance(weight, LazyWeight):
        return None
    if weight.written is None:
        return weight
    state_dict[f"{prefix}weight"] = weight.written
    return None


def _check_shape(weight: LazyWeight, spec: KitchenLayerSpec, shape: tuple[int, ...]) -> None:
    """Stock's code gives the codes the module's shape, unseen. Of a format that only it knows, we have no shape."""
    if kitchen_format(spec.format) is not None and tuple(spec.shape) != shape:
        raise shape_error(spec.shape, shape, weight.path, weight.layer)


def _unfold_for_host(spec: KitchenLayerSpec, state_dict: StateDict, prefix: str) -> None:
    """Puts the layer's tensors under the module's own name, as a file that was made for ComfyUI has them."""
    state_dict.update({prefix + suffix: tensor for suffix, tensor in spec.stored().items()})
    state_dict[f"{prefix}comfy_quant"] = declaration_tensor(spec.declaration)


def _load_packed(
    module: Any, weight: LazyWeight, dtype: torch.dtype, state_dict: StateDict, prefix: str, *args: Any
) -> None:
    """Loads the module without stock's code. This is the one time that the weight is wrapped."""
    del state_dict[f"{prefix}weight"]
    module._parameters.pop("weight", None)
    torch.nn.Module._load_from_state_dict(module, state_dict, prefix, *args)
    if isinstance(weight.stored, PackedWeight):
        packed = fit_weight(weight.stored, module.built_shape, weight.path, weight.layer)
        tensor = wrap(packed.with_policy(module.options.matmul, module.options.activations), dtype)
    else:
        _check_shape(weight, weight.stored, module.built_shape)
        tensor, module.quant_format = weight.stored.load(dtype), weight.stored.format
    module.weight = as_parameter(tensor)


def _exact_because(spec: KitchenLayerSpec, options: Options, disabled: frozenset[str]) -> str:
    if spec.format in disabled:
        return "this device has no kernel for it"
    if options.matmul == "exact":
        return "matmul is exact"
    if spec.is_exact(options.matmul):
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

        def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *args: Any) -> None:
            # ComfyUI only logs these two lists, which fill as the whole model loads. `load_check` takes them.
            _, _, missing, unexpected, _ = args
            self.key_lists = [*getattr(self, "key_lists", ()), (missing, unexpected)]
            if f"{prefix}weight" not in state_dict:
                # Stock would set None, and crash. CLIP-L files usually lack their projection, which still runs.
                if "weight" not in self._parameters:
                    zeros = torch.zeros(self.built_shape, **self.factory_kwargs)
                    self.weight, self.is_missing = parameter(zeros), True
                torch.nn.Module._load_from_state_dict(self, state_dict, prefix, *args)
                return
            self.is_missing = False
            if (weight := _find_packed(state_dict, prefix)) is None:
                super()._load_from_state_dict(state_dict, prefix, *args)
                return
            if isinstance(weight.stored, PackedWeight):
                _load_packed(self, weight, self.factory_kwargs["dtype"], state_dict, prefix, *args)
                _mix_in(self, Linear, QuantizedLinear)
            else:
                self._load_kitchen(weight, weight.stored, state_dict, prefix, *args)
            smoothing, low_rank = weight.corrections.smoothing, weight.corrections.low_rank
            self.register_parameter(SMOOTHING, None if smoothing is None else parameter(smoothing[: self.in_features]))
            if low_rank is not None:
                self.keep_low_rank(low_rank)
            self.register_parameter("weight", self.weight)  # Now as a `QuantizedModule`.
            self.guard_weight()
            weight.uses.add(PACKED)

        def _load_kitchen(
            self, weight: LazyWeight, spec: KitchenLayerSpec, state_dict: StateDict, prefix: str, *args: Any
        ) -> None:
            """Stock's code loads each format that it knows, so a new one needs no update of ours."""
            self.host_runs_format = spec.format in internals.host_formats()
            if self.host_runs_format:
                _check_shape(weight, spec, self.built_shape)
                _unfold_for_host(spec, state_dict, prefix)
                if not internals.quantizes_input(spec.format):
                    state_dict.pop(f"{prefix}input_scale", None)  # Its kernel finds a scale for each token.
                super()._load_from_state_dict(state_dict, prefix, *args)
            else:
                _load_packed(self, weight, self.factory_kwargs["dtype"], state_dict, prefix, *args)
            self.declaration = spec.declaration
            self.kept_exact_because = _exact_because(spec, options, disabled)
            internals.set_full_precision(self, bool(self.kept_exact_because))
            if self.kept_exact_because:  # Also where a model multiplies by the weight itself, as by an `lm_head`.
                self.weight = as_parameter(make_exact(self.weight))
            _mix_in(self, Linear, InputQuantizingLinear if internals.quantizes_input(spec.format) else KitchenLinear)

        def set_weight(self, weight: torch.Tensor, inplace_update: bool = False, **kwargs: Any) -> Any:
            # Hooks ask for an update in place, which stock refuses even for an unquantized layer.
            if not inplace_update:
                return super().set_weight(weight, inplace_update, **kwargs)
            if self.weight.is_pinned():  # It must stay at its address.
                return self.weight.data.copy_(weight)
            # The old one may be mapped read-only from the file, and the caller keeps the new one in a cache.
            return super().set_weight(weight.clone(), **kwargs)

    return Linear


def _decodes_rows(weight: LazyWeight) -> bool:
    """Whether single rows of this weight can be looked up without decoding the rest."""
    if not weight.corrections.is_empty:
        return False
    return isinstance(weight.stored, PackedWeight) or weight.stored.format == "int8_tensorwise"


def _embedding_class(stock: type, options: Options, disabled: frozenset[str]) -> type:
    class Embedding(stock):  # type: ignore[valid-type,misc]
        weight: Any
        is_missing: bool

        def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *args: Any) -> None:
            self.is_missing = getattr(self, "is_missing", True) and f"{prefix}weight" not in state_dict
            self.built_shape, self.options = (self.num_embeddings, self.embedding_dim), options
            weight = _find_packed(state_dict, prefix)
            if weight is not None and _decodes_rows(weight) and self.max_norm is None:
                _load_packed(self, weight, _compute_dtype(self.weight.dtype), state_dict, prefix, *args)
                if isinstance(weight.stored, KitchenLayerSpec):
                    self.declaration = weight.stored.declaration
                    if _exact_because(weight.stored, options, disabled):  # A language model multiplies by it too.
                        self.weight = as_parameter(make_exact(self.weight))
                _mix_in(self, Embedding, QuantizedEmbedding)
                weight.uses.add(PACKED)
                return
            if weight is not None:
                values = weight.expand_values()
                if isinstance(weight.stored, PackedWeight):
                    rows, columns = fit_weight(weight.stored, self.built_shape, weight.path, weight.layer).scheme.shape
                    values = values[:rows, :columns]
                state_dict[f"{prefix}weight"] = values
            super()._load_from_state_dict(state_dict, prefix, *args)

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

        def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *args: Any) -> None:
            if (weight := _find_packed(state_dict, prefix)) is not None:
                spec = weight.stored
                is_plain = weight.corrections.is_empty
                if is_plain and isinstance(spec, KitchenLayerSpec) and spec.format in internals.host_formats():
                    _unfold_for_host(spec, state_dict, prefix)
                    weight.uses.add(PACKED)
                else:
                    state_dict[f"{prefix}weight"] = weight.expand_values()
            super()._load_from_state_dict(state_dict, prefix, *args)

        def can_use_quantized_matmul(self, *args: Any, **kwargs: Any) -> bool:
            return False  # As in our linear layers, the `matmul` option decides.

    return MoEExperts


@cache
def _operations(options: Options, disabled: frozenset[str]) -> type:
    exact = options.matmul == "exact"
    stock: Any = comfy.ops.mixed_precision_ops({}, torch.bfloat16, full_precision_mm=exact, disabled=disabled)
    classes = {
        "Linear": _linear_class(stock.Linear, options, disabled),
        "Embedding": _embedding_class(stock.Embedding, options, disabled),
    }
    if hasattr(stock, "MoEExperts"):
        classes["MoEExperts"] = _experts_class(stock.MoEExperts)
    return type("Operations", (stock,), classes)


def operations(options: Options, device: torch.device) -> type:
    return _operations(options, internals.disabled_formats(device))
