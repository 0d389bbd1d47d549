"""Keeps ComfyUI's patcher from merging LoRAs into quantized weights.

Patches stay in `patcher.patches`, where clones, merges and other packs expect them. They are hidden from ComfyUI
only while it loads or offloads the model, and are then attached to the layers. `patcher_state.py` has the states.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import comfy.lora
import comfy.utils
import torch
from comfy.patcher_extension import CallbacksMP

from ...loaders.files.stamps import FileStamp, check_unchanged
from .. import model_reports
from ..lazy_weights import Deferred
from . import internals
from .adapters import Patch, has_effect
from .linear import QuantizedLinear, packed_layers
from .patcher_state import ModelState, View, Weights
from .patches import attach, device_bytes
from .saving import patched_values, saving_quantized_modules, without_scales
from .storage import QuantizedModule, being_sized, quantized_modules

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _Host
else:
    _Host = object


class SideBranchPatcher(_Host):
    """A mixin over whichever patcher class ComfyUI chose."""

    patches: dict[str, list[Patch]]
    _view = View.WHOLE

    @property
    def _state(self) -> ModelState:
        return ModelState.of(self.model)

    def _is_diverted(self, key: str, layer: QuantizedLinear) -> bool:
        if self._state.weights is Weights.BAKED:
            return False
        # ComfyUI knows nothing of these when it patches an offloaded weight.
        if layer.pre_quant_scale is not None or layer.low_rank is not None:
            return True
        if layer.options.lora_mode == "merge":
            return False
        # Flux learns of a control LoRA from the new width of its input layer's weight.
        built = SimpleNamespace(shape=layer.built_shape)
        return comfy.lora.calculate_shape(self.patches.get(key, ()), built, key) == built.shape

    def _patches_of(self, key: str, layer: QuantizedLinear) -> list[Patch]:
        patches = list(self.patches.get(key, ())) if self._is_diverted(key, layer) else []
        active = {hook.hook_ref: hook.strength for hook in getattr(self.current_hooks, "hooks", ())}
        for hook_ref, hook_patches in self.hook_patches.items():
            for strength, value, strength_model, *rest in hook_patches.get(key, ()):
                if hook_ref in active:
                    patches.append((strength * active[hook_ref], value, strength_model, *rest))
                elif hasattr(value, "weights"):
                    patches.append((0.0, value, 1.0, *rest))
        return patches

    def _compute_dtype(self, layer: QuantizedLinear) -> torch.dtype:
        forced = self.object_patches.get("manual_cast_dtype") or getattr(self.model, "manual_cast_dtype", None)
        return forced or layer.weight.dtype

    def _attach_loras(self) -> None:
        if internals.loaded_patches(self.model) is None:
            return
        left_kernel: Counter[str] = Counter()
        for key, layer in packed_layers(self.model).items():
            had_left, patches = layer.left_kernel, self._patches_of(key, layer)
            layer.loaded_in, layer.activation_dtype = weakref.ref(self.model), self._compute_dtype(layer)
            attach(layer, key, patches, tuple(layer.weight.shape), self.load_device, layer.activation_dtype)
            layer.guard_weight(key, list(filter(has_effect, patches)))
            if layer.host_functions():
                layer.left_kernel, layer.lora_note = True, "patched on the fly (by ComfyUI)"
            elif key in self.patches and not self._is_diverted(key, layer):
                layer.lora_note = "merged and rounded again"
            if layer.left_kernel and not had_left:
                left_kernel[layer.lora_note] += 1
        for how, count in left_kernel.items():
            model_reports.log_left_kernel(count, how)

    def _wanted_lora_bytes(self) -> int:
        return sum(
            device_bytes(layer, self._patches_of(key, layer), tuple(layer.weight.shape), self._compute_dtype(layer))
            for key, layer in packed_layers(self.model).items()
            if self.patches or self.hook_patches or layer.low_rank is not None
        )

    def _held_lora_bytes(self) -> int:
        return sum(layer.lora_bytes for layer in packed_layers(self.model).values())

    @contextmanager
    def _host_view(self, then_attach: bool = True) -> Iterator[None]:
        """Within this, the patcher has no patches on diverted layers, and its sizes leave the LoRAs out."""
        if self._view is not View.WHOLE:
            yield
            return
        layers, patches = packed_layers(self.model), self.patches
        for layer in layers.values():
            layer.stop_watching()  # A model that loads another from within its own call may be offloaded meanwhile.
        for module in quantized_modules(self.model).values():
            module.rewrap()
        self.patches = {k: v for k, v in patches.items() if k not in layers or not self._is_diverted(k, layers[k])}
        self._view = View.HOST
        try:
            with self._state.lent_to_host(self.model), being_sized(layers.values()):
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
            for layer in packed_layers(self.model).values():
                layer.drop_patches()

    def get_combined_hook_patches(self, hooks: Any) -> dict[str, list[Patch]]:
        layers = packed_layers(self.model)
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
            if isinstance(layer, QuantizedLinear) and self._is_diverted(key, layer):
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
                state[key] = Deferred(module.weight.shape, partial(patched_values, self, key, module))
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


def _on_clone(source: Any, clone: Any) -> None:
    clone.size = source.size  # The clone was given a size that includes the LoRAs.
    if not isinstance(clone, SideBranchPatcher):  # A non-dynamic clone is made from ComfyUI's own class.
        clone.__class__ = _with_mixin(clone.__class__)


def adopt(patcher: Any, stamps: Sequence[FileStamp] = ()) -> None:
    internals.check_patcher(patcher)
    ModelState.of(patcher.model).stamps = tuple(stamps)
    patcher.size = 0  # It may have been measured before the weights arrived.
    with being_sized(packed_layers(patcher.model).values()):
        patcher.model_size()  # It keeps the result.
    patcher.__class__ = _with_mixin(patcher.__class__)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, "quantloader", _on_clone)
