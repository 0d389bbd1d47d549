"""The `operations` that ComfyUI builds a model from: its mixed-precision ones, with our linear layer."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor

from ....ops.adapters.merging import merged
from ....ops.layouts import as_parameter, is_packed, unwrap, wrap
from ...options import Options
from ...serialize import layer_tensors
from ..layer import PackedLayer, float_weight
from ..lazy_weights import Delivery, Pending

# A model's `current_weight_patches_uuid` while our patcher has it loaded. Any other patcher replaces it.
LOADED_BY_US = "quantloader"


def _parameter(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter that suits the current side of `inference_mode`. Unload Models runs outside it, prompts inside."""
    if isinstance(tensor, QuantizedTensor):
        return as_parameter(tensor._copy_with(clone_params=False))
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        # Training cannot use an inference tensor. This is an ordinary one over the same memory.
        storage = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*storage)
    return torch.nn.Parameter(tensor, requires_grad=False)


class PackedLinear(PackedLayer):
    """What a linear layer turns into when its weight arrives packed."""

    weight: Any
    bias: Any
    weight_function: list[Any]
    lora_mode: str
    in_features: int
    out_features: int
    attached_in: weakref.ref[torch.nn.Module] | None = None  # The model, while this layer has a LoRA of ours.

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        comfy.ops.run_every_op()
        if not torch.compiler.is_compiling() and self.attached_in is not None:
            _drop_loras_if_taken_over(self.attached_in())
        # Dynamic VRAM and offloading both work through this call. Any dtype but the weight's own would dequantize.
        weight, bias, stream = comfy.ops.cast_bias_weight(
            self,
            dtype=self.weight.dtype,
            device=input.device,
            bias_dtype=input.dtype,
            offloadable=True,
            compute_dtype=input.dtype,
            want_requant=True,
        )
        try:
            return self.run(input, weight if isinstance(weight, QuantizedTensor) else weight.to(input.dtype), bias)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)

    def state_dict(self, *args: Any, destination: Any = None, prefix: str = "", **kwargs: Any) -> Any:
        """The tensors as a file stores them. ComfyUI also adds them up for the layer's size."""
        state = {} if destination is None else destination
        if is_packed(self.weight):
            state.update(layer_tensors(prefix, unwrap(self.weight), self.pre_quant_scale))
        else:
            state[f"{prefix}weight"] = self.weight
        if self.bias is not None:
            state[f"{prefix}bias"] = self.bias
        return state

    def convert_weight(self, weight: torch.Tensor, **_: Any) -> torch.Tensor:
        """ComfyUI's first step in merging a patch into this layer, or this layer into another model."""
        return float_weight(weight, self.pre_quant_scale, weight.dtype)

    def set_weight(
        self, weight: torch.Tensor, inplace_update: bool = False, return_weight: bool = False, **_: Any
    ) -> Any:
        moved = self.weight.to(weight.device)
        if weight.shape != (self.out_features, self.in_features):  # A control LoRA has widened the layer.
            moved = weight.to(moved.dtype)
        # Dynamic VRAM moves small layers by converting and setting them, with no patch between.
        elif not torch.equal(weight, float_weight(moved, self.pre_quant_scale, weight.dtype)):
            moved = wrap(merged(weight, unwrap(moved), self.pre_quant_scale), moved.dtype)
        if return_weight:
            return moved
        self.weight = _parameter(moved)
        return None

    def rewrap(self) -> None:
        """ComfyUI's `nn.Parameter(weight)` raises for a weight that was made outside `inference_mode`."""
        if self.weight.is_inference() != torch.is_inference_mode_enabled():
            self.weight = _parameter(self.weight)


def _drop_loras_if_taken_over(model: Any) -> None:
    """A patcher that another pack built knows nothing of side branches, and applies its own patches."""
    if model is None or model.current_weight_patches_uuid == LOADED_BY_US:
        return
    logging.warning("quantloader: Another pack's patcher has taken over the model. It will merge any LoRAs, with loss.")
    for layer in model.modules():
        if isinstance(layer, PackedLinear):
            layer.free_lora()
            layer.attached_in, layer.lora_note, layer.left_kernel = None, "", False


@cache
def operations(options: Options) -> type:
    # ComfyUI's integer formats stay on its own code, which this class inherits.
    stock: Any = comfy.ops.mixed_precision_ops({}, torch.bfloat16, full_precision_mm=options.matmul == "exact")

    class Linear(stock.Linear):
        is_missing = False

        def __init__(
            self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
        ) -> None:
            super().__init__(in_features, out_features, False, device, dtype)
            # Stock fixes one dtype for the whole model beforehand. Ours is the one that the model asks for.
            dtype = dtype or torch.float32
            self.factory_kwargs["dtype"] = dtype if dtype.itemsize > 1 else torch.bfloat16
            if bias:
                self.bias = torch.nn.Parameter(torch.zeros(out_features, **self.factory_kwargs), requires_grad=False)

        def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
            _drop_marker(state_dict, prefix)
            weight = state_dict.get(f"{prefix}weight")
            if weight is None:
                # Stock would set None, and crash. CLIP-L files usually lack their projection, which still runs.
                if "weight" not in self._parameters:
                    zeros = torch.zeros(self.out_features, self.in_features, **self.factory_kwargs)
                    self.weight, self.is_missing = _parameter(zeros), True
                torch.nn.Module._load_from_state_dict(self, state_dict, prefix, *args)
            elif isinstance(weight, Pending) and weight.kept is None:
                del state_dict[f"{prefix}weight"]
                state_dict.pop(f"{prefix}comfy_quant", None)
                self._parameters.pop("weight", None)
                torch.nn.Module._load_from_state_dict(self, state_dict, prefix, *args)  # The bias.
                self._pack(weight.delivery)
            else:
                if isinstance(weight, Pending):
                    state_dict[f"{prefix}weight"] = weight.unpack()
                super()._load_from_state_dict(state_dict, prefix, *args)

        def set_weight(self, weight: torch.Tensor, inplace_update: bool = False, **kwargs: Any) -> Any:
            # Hooks ask for an update in place, which stock refuses even for an unquantized layer.
            if not inplace_update or isinstance(self.weight, QuantizedTensor):
                return super().set_weight(weight, inplace_update, **kwargs)
            if self.weight.is_pinned():  # It must stay at its address.
                return self.weight.data.copy_(weight)
            # The old one may be mapped read-only from the file, and the caller keeps the new one in a cache.
            return super().set_weight(weight.clone(), **kwargs)

        def _pack(self, delivery: Delivery) -> None:
            delivery.fit((self.out_features, self.in_features))
            weight = delivery.weight.with_policy(options.matmul, options.activations)
            smoothing = delivery.pre_quant_scale
            self.__class__ = Packed
            self.weight = as_parameter(wrap(weight, self.factory_kwargs["dtype"]))
            self.register_parameter("pre_quant_scale", None if smoothing is None else _parameter(smoothing))

        def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
            # Stock detaches every parameter here, which copies the scales, and crashes after Unload Models.
            for name, parameter in list(self._parameters.items()):
                if parameter is None:
                    continue
                moved = fn(parameter)
                if moved is not parameter or parameter.is_inference() > torch.is_inference_mode_enabled():
                    self._parameters[name] = _parameter(moved)
            return self

    class Packed(PackedLinear, Linear):
        lora_mode = options.lora_mode

    class Embedding(stock.Embedding):
        def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
            _drop_marker(state_dict, prefix)
            weight = state_dict.get(f"{prefix}weight")
            # Models index embeddings directly, and a look-up has no kernel to lose.
            if isinstance(weight, Pending) and weight.kept is None:
                weight.delivery.fit(tuple(self.weight.shape))
                state_dict[f"{prefix}weight"] = weight.delivery.values(self.weight.dtype)
            super()._load_from_state_dict(state_dict, prefix, *args)

    return type("Operations", (stock,), {"Linear": Linear, "Embedding": Embedding})


def marker() -> torch.Tensor:
    """An empty `comfy_quant`. Without one, ComfyUI picks dtypes as it would for an unquantized model."""
    return torch.empty(0, dtype=torch.uint8)


def _drop_marker(state_dict: dict[str, Any], prefix: str) -> None:
    key = f"{prefix}comfy_quant"
    if key in state_dict and not state_dict[key].numel():
        del state_dict[key]
