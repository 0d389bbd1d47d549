"""Keeps ComfyUI's patcher from merging LoRAs into packed weights.

Patches stay in `patcher.patches`, where clones, merges and other packs expect them. They are hidden from ComfyUI
only while it loads or offloads the model, and are then attached to the layers.
"""

from __future__ import annotations

import uuid
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import comfy.lora
import comfy.utils
import torch
from comfy.patcher_extension import CallbacksMP

from .. import model_reports
from ..layer import float_weight
from ..lazy_weights import Deferred
from .operations import LOADED_BY_US, PackedLinear
from .patches import Patch, attach, device_bytes
from .saving import saving_packed_layers, unpatched_weight

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _Host
else:
    _Host = object

_MERGED = "quantloader_merged"  # Set on a model whose last load was told to bake every patch in.
_LOADED = "quantloader_loaded"  # On a model: the `patches_uuid` that LOADED_BY_US stands for.
_UNTOUCHED = "quantloader_untouched"  # On a model: the `patches_uuid` of its last load, if ComfyUI patched nothing.


def packed_layers(model: torch.nn.Module) -> dict[str, PackedLinear]:
    """By the key that patches use. Compiling a block adds `_orig_mod` to its layers' names."""
    return {
        f"{name}.weight".replace("_orig_mod.", ""): module
        for name, module in model.named_modules()
        if isinstance(module, PackedLinear)
    }


def _without_scales(state: dict[str, torch.Tensor], layers: dict[str, PackedLinear]) -> dict[str, torch.Tensor]:
    stored = {name for key, layer in layers.items() for name in layer.state_dict(prefix=key.removesuffix("weight"))}
    return {name: value for name, value in state.items() if name not in stored or name.endswith((".weight", ".bias"))}


class SideBranchPatcher(_Host):
    """A mixin over whichever patcher class ComfyUI chose."""

    patches: dict[str, list[Patch]]
    _hiding = False
    _stays_on_device = False

    def _is_diverted(self, key: str, layer: PackedLinear) -> bool:
        if getattr(self.model, _MERGED, False):
            return False
        if layer.pre_quant_scale is not None:  # ComfyUI knows nothing of it when it patches an offloaded weight.
            return True
        if layer.lora_mode == "merge":
            return False
        # Flux learns of a control LoRA from the new width of its input layer's weight.
        built = SimpleNamespace(shape=(layer.out_features, layer.in_features))
        return comfy.lora.calculate_shape(self.patches.get(key, ()), built, key) == built.shape

    def _patches_of(self, key: str, layer: PackedLinear) -> list[Patch]:
        patches = list(self.patches.get(key, ())) if self._is_diverted(key, layer) else []
        active = {hook.hook_ref: hook.strength for hook in getattr(self.current_hooks, "hooks", ())}
        for hook_ref, hook_patches in self.hook_patches.items():
            for strength, value, strength_model, *rest in hook_patches.get(key, ()):
                if hook_ref in active:
                    patches.append((strength * active[hook_ref], value, strength_model, *rest))
                elif hasattr(value, "weights"):
                    patches.append((0.0, value, 1.0, *rest))
        return patches

    def _lora_dtype(self, layer: PackedLinear) -> torch.dtype:
        forced = self.object_patches.get("manual_cast_dtype") or getattr(self.model, "manual_cast_dtype", None)
        return forced or layer.weight.dtype

    def _attach_loras(self) -> None:
        if self.model.current_weight_patches_uuid is None:
            return
        left_kernel: Counter[str] = Counter()
        for key, layer in packed_layers(self.model).items():
            had_left = layer.left_kernel
            shape, dtype = tuple(layer.weight.shape), self._lora_dtype(layer)
            attach(layer, key, self._patches_of(key, layer), shape, self.load_device, dtype)
            layer.attached_in = weakref.ref(self.model) if layer.side_branch or layer.rewrite else None
            if layer.weight_function:
                layer.left_kernel, layer.lora_note = True, "patched on the fly (by ComfyUI)"
            elif key in self.patches and not self._is_diverted(key, layer):
                layer.lora_note = "merged and rounded again"
            if layer.left_kernel and not had_left:
                left_kernel[layer.lora_note] += 1
        for name, module in self.model.named_modules():
            if getattr(module, "layout_type", None):  # One of ComfyUI's integer formats.
                module.lora_note = "merged by ComfyUI and rounded again" * (f"{name}.weight" in self.patches)
        for how, count in left_kernel.items():
            model_reports.log_left_kernel(count, how)

    def _wanted_lora_bytes(self) -> int:
        if not self.patches and not self.hook_patches:
            return 0
        return sum(
            device_bytes(self._patches_of(key, layer), tuple(layer.weight.shape), self._lora_dtype(layer))
            for key, layer in packed_layers(self.model).items()
        )

    def _held_lora_bytes(self) -> int:
        return sum(layer.lora_bytes for layer in packed_layers(self.model).values())

    @contextmanager
    def _host_view(self, then_attach: bool = True) -> Iterator[None]:
        """Within this, the patcher has no patches on diverted layers, and its sizes leave the LoRAs out."""
        if self._hiding:
            yield
            return
        layers = packed_layers(self.model)
        for layer in layers.values():
            layer.rewrap()
        patches = self.patches
        self.patches = {k: v for k, v in patches.items() if k not in layers or not self._is_diverted(k, layers[k])}
        self._hiding, model = True, self.model
        # Another pack's clone can share our `patches_uuid`. Neither may take the other's load for its own.
        if (loaded := model.current_weight_patches_uuid) is not None:
            model.current_weight_patches_uuid = getattr(model, _LOADED) if loaded == LOADED_BY_US else uuid.uuid4()
        try:
            yield
        finally:
            self.patches, self._hiding, self._stays_on_device = patches, False, False
            if model.current_weight_patches_uuid is not None:
                setattr(model, _LOADED, model.current_weight_patches_uuid)
                model.current_weight_patches_uuid = LOADED_BY_US
        if then_attach:
            try:
                self._attach_loras()
            except Exception:
                # ComfyUI lists a model as loaded only afterwards, so nothing else would free its VRAM.
                self.current_hooks = None
                self.detach()
                raise

    def _expect_merge(self, force_patch_weights: bool) -> None:
        """Nodes that read the weights afterwards ask for `force_patch_weights`, and must find the LoRAs in them."""
        if not self._hiding and force_patch_weights != getattr(self.model, _MERGED, False):
            setattr(self.model, _MERGED, force_patch_weights)
            if self.model.current_weight_patches_uuid is not None:
                self.model.current_weight_patches_uuid = uuid.uuid4()  # No clone's, so the weights are restored.

    def _skip_reload_if_untouched(self) -> None:
        """New patches make dynamic VRAM send every weight again, which is needless if all of them are ours."""
        untouched = not (self.patches or self.weight_wrapper_patches or self.force_cast_weights)
        loaded = self.model.current_weight_patches_uuid
        if untouched and loaded is not None and loaded == getattr(self.model, _UNTOUCHED, None):
            self.model.current_weight_patches_uuid = self.patches_uuid
        setattr(self.model, _UNTOUCHED, self.patches_uuid if untouched else None)

    def model_size(self) -> int:
        return super().model_size() + (0 if self._hiding else self._wanted_lora_bytes())

    def loaded_size(self) -> int:
        return super().loaded_size() + (0 if self._hiding else self._held_lora_bytes())

    def load(
        self,
        device_to: Any = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._expect_merge(force_patch_weights)
        with self._host_view():
            return super().load(device_to, lowvram_model_memory, force_patch_weights, *args, **kwargs)

    def partially_load(
        self, device_to: Any, extra_memory: float = 0, force_patch_weights: bool = False, **kwargs: Any
    ) -> Any:
        self._expect_merge(force_patch_weights)
        extra_memory -= self._wanted_lora_bytes() - self._held_lora_bytes()
        if not self.model.model_loaded_weight_memory:
            extra_memory = max(extra_memory, 0.1)  # ComfyUI's "load nothing". Less would skip its set-up.
        with self._host_view():
            self._skip_reload_if_untouched()
            # When the patches change, ComfyUI moves the whole model off the device and back, to restore weights.
            stays = self._stays_on_device = not self.is_dynamic() and self.model.device == device_to
            loaded = super().partially_load(device_to, extra_memory, force_patch_weights, **kwargs)
            if stays and self.model.model_lowvram:
                for module in self.model.modules():
                    if hasattr(module, "prev_comfy_cast_weights") and not getattr(module, "comfy_patched_weights", 0):
                        module.to(self.offload_device)  # It fitted before and no longer does.
        return loaded

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        with self._host_view(then_attach=False):
            return super().partially_unload(*args, **kwargs)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        stays, self._stays_on_device = self._stays_on_device, False
        if not unpatch_weights:
            super().unpatch_model(device_to, unpatch_weights)
            return
        with self._host_view(then_attach=False):
            super().unpatch_model(None if stays else device_to, unpatch_weights)
        if not stays:
            for layer in packed_layers(self.model).values():
                layer.free_lora()
                layer.attached_in = None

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

    def _patched_values(self, key: str, layer: PackedLinear) -> torch.Tensor:
        weight = unpatched_weight(self, key, layer).to(self.load_device)
        values = float_weight(weight, layer.pre_quant_scale, torch.float32)
        return comfy.lora.calculate_weight(self.patches[key], values, key)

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
        if not self._hiding and key in self.patches and key.endswith(".weight"):
            layer = comfy.utils.get_attr(self.model, key.removesuffix(".weight"))
            if isinstance(layer, PackedLinear) and return_weight:
                return self._patched_values(key, layer)
            if isinstance(layer, PackedLinear) and self._is_diverted(key, layer):
                return None
        return super().patch_weight_to_device(key, device_to, inplace_update, return_weight, *args, **kwargs)

    def model_state_dict(self, filter_prefix: str | None = None) -> dict[str, torch.Tensor]:
        """Whole weights. Merges and hooks look each key up as an attribute, which a scale's key is not."""
        layers = packed_layers(self.model)
        state = _without_scales(super().model_state_dict(filter_prefix), layers)
        for key in layers.keys() & state.keys():
            layer = layers[key]
            state[key] = layer.weight
            # Extract and Save Lora expects a loaded layer's weight to hold its patches.
            if key in self.patches and getattr(layer, "comfy_patched_weights", False):
                state[key] = Deferred(layer.weight.shape, partial(self._patched_values, key, layer))
        return state

    def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> dict[str, torch.Tensor]:
        layers = {key: layer for key, layer in packed_layers(self.model).items() if key.startswith(prefix)}
        with saving_packed_layers(self, layers) as tensors:
            state = super().model_state_dict_for_saving(model, prefix)
        state = _without_scales(state, {key.removeprefix(prefix): layer for key, layer in layers.items()})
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


def adopt(patcher: Any) -> None:
    patcher.size = 0  # It may have been measured before the weights arrived.
    patcher.__class__ = _with_mixin(patcher.__class__)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, "quantloader", _on_clone)
