"""How ComfyUI fetches, moves, patches and saves a module whose weight is quantized."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.checkpoint import Notice
from ...loaders.corrections import LOW_RANK_KEYS, Corrections
from ...loaders.options import Options
from ...loaders.save import declaration_tensor, layer_tensors
from ...ops.lora.forms import LowRank
from ...ops.tensor.layout import as_parameter, is_packed, unwrap
from .. import model_reports
from . import internals
from .stand_ins import Watched, is_whole_weight

# A model's mark of its loaded patches while our patcher has it loaded. Any other patcher replaces it.
LOADED_BY_US = "quantloader"

# What a module's `state_dict` is asked for.
FOR_SAVING, FOR_SIZING, FOR_COPYING = "saving", "sizing", "copying"

_MERGED_BY_OTHERS = Notice(
    "Another node had ComfyUI merge the LoRAs into the quantized weights, where rounding buries much of them in noise.",
    "Remove nodes that rebuild the model or bake patches into it.",
)


def parameter(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter that suits the current side of `inference_mode`. Unload Models runs outside it, prompts inside."""
    if isinstance(tensor, QuantizedTensor):
        return as_parameter(tensor._copy_with(clone_params=False))
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        # Training cannot use an inference tensor. This is an ordinary one over the same memory.
        storage = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*storage)
    return torch.nn.Parameter(tensor, requires_grad=False)


def _codes(weight: Any) -> Any:
    return weight._qdata if isinstance(weight, QuantizedTensor) else weight


class MovesParameters:
    _parameters: dict[str, Any]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # Stock detaches every parameter here, which copies the scales, and crashes after Unload Models.
        for name, old in list(self._parameters.items()):
            if old is None:
                continue
            moved = fn(old)
            if moved is not old or (old.is_inference() and not torch.is_inference_mode_enabled()):
                self._parameters[name] = parameter(moved)
        return self


class _WholeWeightFunction:
    """A weight function. It gives host code that fetches the weight and multiplies by hand all that the layer adds."""

    def __init__(self, module: QuantizedModule) -> None:
        self.module = weakref.ref(module)

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        module = self.module()
        if module is None:
            return weight
        if torch.compiler.is_compiling():  # Nothing tells there whether `weight` is whole already.
            return module.whole_weight(module._parameters["weight"].to(weight.device), weight.dtype)
        if module.weight_use is not None:
            module.weight_use.has_run = True
        module.multiplied_by_hand = not module.host_functions()
        return weight if is_whole_weight(weight) else module.whole_weight(weight, weight.dtype)


class QuantizedModule(Watched):
    """A mixin for a linear layer or an embedding, with a weight in our layouts or in kitchen's."""

    bias: Any
    options: Options
    built_shape: tuple[int, int]  # A control LoRA can widen the weight.
    declaration: dict[str, Any]  # The `comfy_quant` of a weight in kitchen's layouts.
    kept_exact_because = ""  # Why we keep such a weight off its kernel, if we do.
    loaded_in: weakref.ref[torch.nn.Module] | None = None  # The model, once our patcher has adopted it.
    activation_dtype: torch.dtype | None = None  # The model's, as of its last load.
    merged_patches: Any = None  # The `patches_uuid` of that load, if it had ComfyUI merge patches into this weight.
    state_dict_use = FOR_SAVING
    _has_whole_weight = False
    _codes_before_move: weakref.ref[torch.Tensor] | None = None

    @property
    def needs_forward(self) -> bool:
        """Whether a fused path of the host, which skips `forward`, would lose something."""
        return True

    def host_functions(self) -> list[internals.WeightFunction]:
        return [each for each in internals.weight_functions(self) if not isinstance(each, _WholeWeightFunction)]

    def fetch_stored(self, input: torch.Tensor, dtype: torch.dtype) -> tuple[Any, Any, Any]:
        """`internals.fetch_weights` for our own code, which wants the weight as it is stored."""
        has_patches = self._has_whole_weight and self.lora_note
        if has_patches and self.loaded_in is not None and not torch.compiler.is_compiling():
            _drop_patches_if_taken_over(self.loaded_in())
        if not self._has_whole_weight:
            return internals.fetch_weights(self, input, dtype)
        functions = internals.weight_functions(self)
        internals.set_weight_functions(self, self.host_functions())
        try:
            return self.fetch_unwatched(input, dtype)
        finally:
            internals.set_weight_functions(self, functions)

    def guard_weight(self) -> None:
        """Readies the module for host code that goes round `forward`."""
        self._has_whole_weight = self.is_more_than_its_weight
        self.multiplied_by_hand = self.multiplied_by_hand and (self._has_whole_weight or bool(self.lora_note))
        whole = [_WholeWeightFunction(self)] if self._has_whole_weight else []
        internals.set_weight_functions(self, [*whole, *self.host_functions()])
        internals.force_forward(self, "layer", self.needs_forward)

    def drop_patches(self) -> None:
        self.free_lora()
        self.guard_weight()

    def forget_weight(self) -> None:
        super().forget_weight()
        self._codes_before_move = None

    def register_parameter(self, name: str, param: Any) -> None:
        """Every assignment of a new weight comes through here. So does dynamic VRAM, undoing a move."""
        if name == "weight":
            if self._codes_before_move is None or self._codes_before_move() is not _codes(param):
                self.forget_weight()
            param = as_parameter(param) if isinstance(param, QuantizedTensor) else param
        super().register_parameter(name, param)  # type: ignore[misc]

    def stored_as(self, prefix: str, weight: torch.Tensor, low_rank: LowRank | None = None) -> dict[str, torch.Tensor]:
        """The tensors that a file holds for this module, but for its bias, with this weight and low-rank term."""
        if not isinstance(weight, QuantizedTensor):
            return {f"{prefix}weight": weight}
        if is_packed(weight):
            corrections = self.corrections if low_rank is None else Corrections(self.pre_quant_scale, low_rank)
            return layer_tensors(prefix, unwrap(weight), corrections)
        tensors = {prefix + name: self._parameters.get(name) for name in ("input_scale", "pre_quant_scale")}
        tensors[f"{prefix}comfy_quant"] = declaration_tensor(self.declaration)
        tensors |= weight.state_dict(f"{prefix}weight")
        return {key: tensor for key, tensor in tensors.items() if tensor is not None}

    def state_dict(self, *args: Any, destination: Any = None, prefix: str = "", **kwargs: Any) -> Any:
        state, weight = {} if destination is None else destination, self._parameters["weight"]
        if self.state_dict_use != FOR_COPYING:
            state.update(self.stored_as(prefix, weight))
        elif self.is_more_than_its_weight or self.kept_exact_because:
            state[f"{prefix}weight"] = self.whole_weight(weight, torch.float32).to("cpu", weight.dtype)
        else:
            state[f"{prefix}weight"] = weight
        if self.state_dict_use == FOR_SIZING:  # A low-rank term goes to the GPU as LoRAs do, and counts as one.
            for key in LOW_RANK_KEYS:
                state.pop(prefix + key, None)
        if self.bias is not None:
            state[f"{prefix}bias"] = self.bias
        return state

    def convert_weight(self, weight: torch.Tensor, **_: Any) -> torch.Tensor:
        """ComfyUI's first step in merging a patch into this layer, or this layer into another model."""
        return self.values(weight, weight.dtype)

    def set_weight(
        self, weight: torch.Tensor, inplace_update: bool = False, return_weight: bool = False, **_: Any
    ) -> Any:
        old = self._parameters["weight"]
        moved = old.to(weight.device)
        if weight.shape != self.built_shape:
            new = weight.to(moved.dtype)
        elif torch.equal(weight, self.values(moved, weight.dtype)):
            new = moved  # Dynamic VRAM moves small layers by converting and setting them, with no patch between.
        else:
            new = self.requantize(weight, moved)
            if self.options.lora_mode != "merge" and self.loaded_in is not None and (model := self.loaded_in()):
                model_reports.warn(model, _MERGED_BY_OTHERS, once=True)
        if return_weight:
            return new
        if new is moved:
            self._parameters["weight"], self._codes_before_move = parameter(new), weakref.ref(_codes(old))
        else:
            self.register_parameter("weight", parameter(new))
        return None

    def rewrap(self) -> None:
        """ComfyUI's `nn.Parameter(weight)` raises for a weight that was made outside `inference_mode`."""
        weight = self._parameters["weight"]
        if weight.is_inference() != torch.is_inference_mode_enabled():
            self._parameters["weight"] = parameter(weight)


@contextmanager
def state_dicts_for(use: str, modules: Iterable[QuantizedModule]) -> Iterator[None]:
    """ComfyUI adds up a state dict for a layer's size, and a Control-LoRA copies the weights in it without scales."""
    before = {module: module.state_dict_use for module in modules}
    for module in before:
        vars(module)["state_dict_use"] = use
    try:
        yield
    finally:
        for module, earlier in before.items():
            vars(module)["state_dict_use"] = earlier


def quantized_modules(model: torch.nn.Module, kind: type = QuantizedModule) -> dict[str, Any]:
    """By the key that patches use. Compiling a block adds `_orig_mod` to its layers' names."""
    return {
        f"{name}.weight".replace("_orig_mod.", ""): module
        for name, module in model.named_modules()
        if isinstance(module, kind)
    }


def _drop_patches_if_taken_over(model: Any) -> None:
    """A patcher that another pack built knows nothing of side branches, and applies its own patches."""
    if model is None or internals.loaded_patches(model) == LOADED_BY_US:
        return
    for module in quantized_modules(model).values():
        module.drop_patches()
        module.lora_note, module.left_kernel = "", False
