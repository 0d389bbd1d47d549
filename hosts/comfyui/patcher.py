"""Keeps ComfyUI's patcher from merging LoRAs into quantized weights.

Patches stay in `patcher.patches`, where clones, merges and other packs expect them. They are hidden from ComfyUI
only while it loads or offloads the model, and are then attached to the layers.
"""

from __future__ import annotations

import uuid
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import comfy.controlnet
import comfy.lora
import comfy.utils
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ...loaders.files.stamps import FileStamp, check_unchanged
from .. import model_reports
from . import internals
from .adapters import Patch
from .lazy_weights import LazyTensor
from .linear import QuantizedLinear
from .patches import attach, device_bytes
from .saving import patched_values, saving_quantized_modules, without_scales
from .stand_ins import keep_watching
from .storage import FOR_COPYING, FOR_SIZING, LOADED_BY_US, QuantizedModule, quantized_modules, state_dicts_for

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _Host
else:
    _Host = object


class View(Enum):
    """What one patcher shows of itself."""

    WHOLE = auto()  # To nodes and clones: all of its patches, and sizes that count the LoRAs.
    HOST = auto()  # To ComfyUI, while it loads or offloads: only the patches that it should merge.
    # The same, until ComfyUI has restored the weights for new patches. It would move the whole model off the device
    # and back for that.
    HOST_RESTORING = auto()


class Weights(Enum):
    """What the last load had ComfyUI do to a model's weights."""

    UNTOUCHED = auto()  # Nothing: every patch runs beside a layer.
    PATCHED = auto()  # Merge the patches that do not.
    BAKED = auto()  # Merge them all, for a node that reads the weights afterwards.


@dataclass
class ModelState:
    weights: Weights = Weights.PATCHED
    patches_uuid: Any = None  # Of our last load. The model itself is marked LOADED_BY_US.
    stamps: tuple[FileStamp, ...] = ()  # Of the files that its weights are views of.

    @classmethod
    def of(cls, model: Any) -> ModelState:
        return vars(model).setdefault("quantloader_state", cls())

    def begin_load(self, model: Any, bake: bool) -> None:
        if bake == (self.weights is Weights.BAKED):
            return
        self.weights = Weights.BAKED if bake else Weights.PATCHED
        if internals.loaded_patches(model) is not None:
            internals.set_loaded_patches(model, uuid.uuid4())  # No clone's, so ComfyUI restores the weights.

    def forget_untouched(self) -> None:
        if self.weights is Weights.UNTOUCHED:
            self.weights = Weights.PATCHED

    def skip_reload_if_untouched(self, model: Any, patches_uuid: Any, host_patches: bool) -> None:
        """New patches make dynamic VRAM send every weight again, which is needless if all of them are ours."""
        if self.weights is Weights.BAKED:
            return
        loaded = internals.loaded_patches(model)
        still_ours = loaded is not None and loaded == self.patches_uuid
        if still_ours and self.weights is Weights.UNTOUCHED and not host_patches:
            internals.set_loaded_patches(model, patches_uuid)
        self.weights = Weights.PATCHED if host_patches else Weights.UNTOUCHED

    @contextmanager
    def lent_to_host(self, model: Any) -> Iterator[None]:
        """Another pack's clone can share our `patches_uuid`. Neither may take the other's load for its own."""
        loaded = internals.loaded_patches(model)
        if loaded == LOADED_BY_US:
            internals.set_loaded_patches(model, self.patches_uuid)
        elif loaded is not None:
            internals.set_loaded_patches(model, uuid.uuid4())
        try:
            yield
        finally:
            if (loaded := internals.loaded_patches(model)) is not None:
                self.patches_uuid = loaded
                internals.set_loaded_patches(model, LOADED_BY_US)


class SideBranchPatcher(_Host):
    """A mixin over whichever patcher class ComfyUI chose."""

    patches: dict[str, list[Patch]]
    _view = View.WHOLE

    @property
    def _state(self) -> ModelState:
        return ModelState.of(self.model)

    def _is_diverted(self, key: str, layer: QuantizedModule) -> bool:
        if self._state.weights is Weights.BAKED:
            return False
        # ComfyUI knows nothing of these when it patches an offloaded weight.
        if layer.pre_quant_scale is not None or layer.low_rank is not None:
            return True
        if layer.options.lora_mode == "merge" and isinstance(layer, QuantizedLinear):
            return False
        # Flux learns of a control LoRA from the new width of its input layer's weight.
        built = SimpleNamespace(shape=layer.built_shape)
        return comfy.lora.calculate_shape(self.patches.get(key, ()), built, key) == built.shape

    def _patches_of(self, key: str, layer: QuantizedModule) -> list[Patch]:
        patches = list(self.patches.get(key, ())) if self._is_diverted(key, layer) else []
        active = {hook.hook_ref: hook.strength for hook in getattr(self.current_hooks, "hooks", ())}
        for hook_ref, hook_patches in self.hook_patches.items():
            for strength, value, strength_model, *rest in hook_patches.get(key, ()):
                if hook_ref in active:
                    patches.append((strength * active[hook_ref], value, strength_model, *rest))
                elif hasattr(value, "weights"):
                    patches.append((0.0, value, 1.0, *rest))
        return patches

    def _compute_dtype(self, layer: QuantizedModule) -> torch.dtype:
        forced = self.object_patches.get("manual_cast_dtype") or getattr(self.model, "manual_cast_dtype", None)
        return forced or layer.weight.dtype

    def _attach_loras(self) -> None:
        if internals.loaded_patches(self.model) is None:
            return
        keep_watching(self.model)
        left_kernel: Counter[str] = Counter()
        for key, layer in quantized_modules(self.model).items():
            had_left, patches = layer.left_kernel, self._patches_of(key, layer)
            layer.activation_dtype = self._compute_dtype(layer)
            attach(layer, key, patches, tuple(layer.weight.shape), self.load_device, layer.activation_dtype)
            layer.guard_weight()
            is_merged = key in self.patches and not self._is_diverted(key, layer)
            if layer.merged_patches != (merged := self.patches_uuid if is_merged else None):
                layer.merged_patches = merged
                layer.forget_weight()  # Dynamic VRAM merges into its own copy, and assigns nothing.
            if layer.host_functions():
                layer.left_kernel, layer.lora_note = True, "patched on the fly (by ComfyUI)"
            elif is_merged:
                layer.lora_note = "merged and rounded again"
            if layer.left_kernel and not had_left:
                left_kernel[layer.lora_note] += 1
        for how, count in left_kernel.items():
            model_reports.log_left_kernel(count, how)

    def _wanted_lora_bytes(self) -> int:
        return sum(
            device_bytes(layer, self._patches_of(key, layer), tuple(layer.weight.shape), self._compute_dtype(layer))
            for key, layer in quantized_modules(self.model).items()
            if self.patches or self.hook_patches or layer.low_rank is not None
        )

    def _held_lora_bytes(self) -> int:
        return sum(layer.lora_bytes for layer in quantized_modules(self.model).values())

    @contextmanager
    def _host_view(self, then_attach: bool = True) -> Iterator[None]:
        """Within this, the patcher has no patches on diverted layers, and its sizes leave the LoRAs out."""
        if self._view is not View.WHOLE:
            yield
            return
        layers, patches = quantized_modules(self.model), self.patches
        for layer in layers.values():
            layer.weight_use = None  # A model that loads another from within its own call may be offloaded meanwhile.
            layer.rewrap()
        self.patches = {k: v for k, v in patches.items() if k not in layers or not self._is_diverted(k, layers[k])}
        self._view = View.HOST
        try:
            with self._state.lent_to_host(self.model), state_dicts_for(FOR_SIZING, layers.values()):
                yield
        finally:
            self.patches, self._view = patches, View.WHOLE
        if then_attach:
            try:
                self._attach_loras()
            except Exception:
                # ComfyUI lists a model as loaded only afterwards, so nothing else would free its VRAM.
                self.current_hooks = None
                self.detach()
                raise

    def model_size(self) -> int:
        return super().model_size() + (self._wanted_lora_bytes() if self._view is View.WHOLE else 0)

    def loaded_size(self) -> int:
        return super().loaded_size() + (self._held_lora_bytes() if self._view is View.WHOLE else 0)

    def load(
        self,
        device_to: Any = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._view is View.WHOLE:
            self._state.begin_load(self.model, force_patch_weights)
            self._state.forget_untouched()
        with self._host_view():
            return super().load(device_to, lowvram_model_memory, force_patch_weights, *args, **kwargs)

    def partially_load(
        self, device_to: Any, extra_memory: float = 0, force_patch_weights: bool = False, **kwargs: Any
    ) -> Any:
        check_unchanged(self._state.stamps)
        self._state.begin_load(self.model, force_patch_weights)
        extra_memory -= self._wanted_lora_bytes() - self._held_lora_bytes()
        if not internals.holds_weights_on_device(self.model):
            extra_memory = max(extra_memory, 0.1)  # ComfyUI's "load nothing". Less would skip its set-up.
        with self._host_view():
            host_patches = bool(self.patches or self.weight_wrapper_patches or self.force_cast_weights)
            self._state.skip_reload_if_untouched(self.model, self.patches_uuid, host_patches)
            stays = not self.is_dynamic() and self.model.device == device_to
            self._view = View.HOST_RESTORING if stays else View.HOST
            loaded = super().partially_load(device_to, extra_memory, force_patch_weights, **kwargs)
            if stays:
                for module in internals.offloaded_modules(self.model):
                    module.to(self.offload_device)  # It may have fitted before.
        return loaded

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        with self._host_view(then_attach=False):
            return super().partially_unload(*args, **kwargs)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        stays = self._view is View.HOST_RESTORING
        if stays:
            self._view = View.HOST
        if not unpatch_weights:
            super().unpatch_model(device_to, unpatch_weights)
            return
        with self._host_view(then_attach=False):
            super().unpatch_model(None if stays else device_to, unpatch_weights)
        if not stays:
            for layer in quantized_modules(self.model).values():
                layer.drop_patches()

    def get_combined_hook_patches(self, hooks: Any) -> dict[str, list[Patch]]:
        layers = quantized_modules(self.model)
        return {key: each for key, each in super().get_combined_hook_patches(hooks).items() if key not in layers}

    def patch_hooks(self, hooks: Any) -> None:
        hooked = self.current_hooks is not None or hooks is not None
        with self._host_view() if hooked else nullcontext():
            super().patch_hooks(hooks)

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        with self._host_view() if self.current_hooks is not None else nullcontext():
            super().unpatch_hooks(*args, **kwargs)

    def patch_weight_to_device(
        self,
        key: str,
        device_to: Any = None,
        inplace_update: bool = False,
        return_weight: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Nodes call this too: to read a patched weight, or to load a model their own way."""
        if self._view is View.WHOLE and key in self.patches and key.endswith(".weight"):
            layer = comfy.utils.get_attr(self.model, key.removesuffix(".weight"))
            if isinstance(layer, QuantizedModule) and return_weight:
                return patched_values(self, key, layer)
            if isinstance(layer, QuantizedModule) and self._is_diverted(key, layer):
                return None
        return super().patch_weight_to_device(key, device_to, inplace_update, return_weight, *args, **kwargs)

    def model_state_dict(self, filter_prefix: str | None = None) -> dict[str, torch.Tensor]:
        """Whole weights. Merges and hooks look each key up as an attribute, which a scale's key is not."""
        modules = quantized_modules(self.model)
        state = without_scales(super().model_state_dict(filter_prefix), modules)
        for key in modules.keys() & state.keys():
            module = modules[key]
            state[key] = module.weight
            # Extract and Save Lora expects a loaded layer's weight to hold its patches.
            if key in self.patches and internals.is_resident(module):
                state[key] = LazyTensor(module.weight.shape, partial(patched_values, self, key, module))
        return state

    def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> dict[str, torch.Tensor]:
        modules = {key: each for key, each in quantized_modules(self.model).items() if key.startswith(prefix)}
        with saving_quantized_modules(self, modules) as tensors:
            state = super().model_state_dict_for_saving(model, prefix)
        state = without_scales(state, {key.removeprefix(prefix): each for key, each in modules.items()})
        state.update({key.removeprefix(prefix): tensor for key, tensor in tensors.items()})
        return state


@cache
def _with_mixin(host_class: type) -> type:
    # ComfyUI and other packs log and compare the class's name.
    return type(host_class.__name__, (SideBranchPatcher, host_class), {})


def _mix_in(patcher: Any) -> None:
    if not isinstance(patcher, SideBranchPatcher):
        patcher.__class__ = _with_mixin(patcher.__class__)


def _on_clone(source: Any, clone: Any) -> None:
    clone.size = source.size  # The clone was given a size that includes the LoRAs.
    _mix_in(clone)  # A non-dynamic clone is made from ComfyUI's own class.


def _uses_control_lora(conditions: dict[str, Any]) -> bool:
    controls = [each.get("control") for listed in conditions.values() for each in listed or ()]
    while controls := [each for each in controls if each is not None]:
        if any(isinstance(each, comfy.controlnet.ControlLora) for each in controls):
            return True
        controls = [each.previous_controlnet for each in controls]
    return False


def _sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
    guider, copied = executor.class_obj, []
    _mix_in(guider.model_patcher)  # Another pack may have given its clone a class of its own.
    if _uses_control_lora(guider.conds):  # It builds itself from the state dict of the U-Net's first half.
        modules = quantized_modules(guider.model_patcher.model)
        copied = [module for key, module in modules.items() if ".output_blocks." not in key]
    with state_dicts_for(FOR_COPYING, copied):
        samples = executor(*args, **kwargs)
    check_unchanged(ModelState.of(guider.model_patcher.model).stamps)
    return samples


def adopt(patcher: Any, stamps: Sequence[FileStamp] = ()) -> None:
    internals.check_patcher(patcher)
    ModelState.of(patcher.model).stamps = tuple(stamps)
    for layer in quantized_modules(patcher.model).values():
        layer.loaded_in = weakref.ref(patcher.model)
    patcher.size = 0  # It may have been measured before the weights arrived.
    with state_dicts_for(FOR_SIZING, quantized_modules(patcher.model).values()):
        patcher.model_size()  # It keeps the result.
    _mix_in(patcher)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, "quantloader", _on_clone)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "quantloader", _sample)
