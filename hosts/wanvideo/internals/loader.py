"""The wrapper's loader node, which builds the model for us."""

from __future__ import annotations

import copy
import inspect
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import torch

from ....loaders.errors import shortened
from ...comfyui.history import NODE_CLASS_MAPPINGS
from . import passes, sampler
from .model import SUPPORTED_VERSION, StateDict, WrapperError, mentions, note_merged_keys, offer_names_to_loras, require

LOADER_NODE = "WanVideoModelLoader"

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp16_fast": torch.float16}
_ATTENTION_MODES = (
    "sdpa",
    "flash_attn_2",
    "flash_attn_3",
    "sageattn",
    "sageattn_3",
    "radial_sage_attention",
    "sageattn_compiled",
    "sageattn_ultravico",
    "comfy",
)
_PIPELINE_KEYS = ("sd", "base_dtype", "control_lora", "quantization")


def attention_modes() -> list[str]:
    """The installed wrapper's choices, so that a mode added later can be picked here too."""
    try:
        return list(NODE_CLASS_MAPPINGS[LOADER_NODE].INPUT_TYPES()["optional"]["attention_mode"][0])
    except (AttributeError, KeyError, TypeError):
        return list(_ATTENTION_MODES)


class StockLoader:
    """The wrapper's loader, run as a private copy so that none of its globals change."""

    def __init__(self, inputs: Mapping[str, Any], installed: Mapping[str, Any] | None = None) -> None:
        installed = NODE_CLASS_MAPPINGS if installed is None else installed
        if LOADER_NODE not in installed:
            raise WrapperError(
                "This node needs ComfyUI-WanVideoWrapper, which is not installed or failed to load. Install it with "
                f"ComfyUI Manager (version {SUPPORTED_VERSION} is supported) and restart ComfyUI. For ComfyUI's own "
                'samplers, use "Load FP8/NVFP4 Model" instead.'
            )
        self._node = installed[LOADER_NODE]
        self._function = cast(types.FunctionType, getattr(self._node, "loadmodel", None))
        for name in ("load_torch_file", "_replace_linear", "add_lora_weights", "folder_paths"):
            require(mentions(self._function, name), f"its loader no longer uses {name}")
        for name in (*inputs, "quantization"):
            require(name in inspect.signature(self._function).parameters, f"its loader has no input named {name}")
        scope = self._function.__globals__
        require(mentions(scope.get("load_weights"), "set_module_tensor_to_device"), "it loads weights in a new way")
        process = getattr(installed.get("WanVideoSampler"), "process", None)
        require(mentions(process, "load_weights") and mentions(process, "sd"), "its sampler no longer loads weights")
        sampler.check_samplers(process)
        self.inputs = dict(inputs)
        self.resting_device = torch.device("cpu")  # Where the loader wants the weights to wait. Known once it has run.

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.inputs["base_precision"]]

    @property
    def extra_paths(self) -> list[str]:
        """The other files whose weights the loader adds to the model's."""
        paths = [extra["path"] for extra in self.inputs.get("extra_model") or ()]
        multitalk = self.inputs.get("multitalk_model")
        return paths if multitalk is None else [*paths, multitalk["model_path"]]

    def load_unchanged(self, path: str, files: Mapping[str, StateDict]) -> Any:
        """What the wrapper's own node gives for these tensors."""

        def read(name: str) -> StateDict:
            return {key: tensor.to(self.resting_device) for key, tensor in files[name].items()}

        return self._run(path, files, read, self.inputs, {"apply_lora": self._merge_loras})

    def load_without_merging(self, path: str, files: Mapping[str, StateDict]) -> Any:
        """A patcher whose model has plain linear layers and no weights yet, with all LoRAs left in `patches`.

        The loader only looks at these tensors' shapes. Its state dict holds the same objects, under its own names.
        """
        inputs = dict(self.inputs)
        if inputs.get("vram_management_args") is not None:
            raise ValueError(
                "WanVideo VRAM Management cannot run a quantized model, because it unpacks each layer into its own "
                "kind. Disconnect vram_management_args and use WanVideo Block Swap instead."
            )
        if inputs.get("lora"):
            inputs["lora"] = [lora | {"merge_loras": False, "low_mem_load": False} for lora in inputs["lora"]]
        if multitalk := inputs.get("multitalk_model"):
            # Every loader linked to the MultiTalk node gets this same module, and we are about to swap its layers.
            inputs["multitalk_model"] = multitalk | {"proj_model": copy.deepcopy(multitalk["proj_model"])}
        replaced = {"_replace_linear": lambda model, *_, **__: model, "add_lora_weights": self._add_loras}
        patcher = self._run(path, files, files.__getitem__, inputs, replaced)

        pipeline = getattr(patcher.model, "pipeline", {})
        require(all(key in pipeline for key in _PIPELINE_KEYS), "its model keeps its settings in a new way")
        require(pipeline["sd"] and pipeline["quantization"] == "disabled", "its loader changes the weights itself")
        transformer = patcher.model.diffusion_model
        require(hasattr(transformer, "patched_linear"), "it offloads weights in a new way")
        sampler.check(transformer)
        passes.check_swapping(transformer)
        if scale := next((key for key in pipeline["sd"] if key.endswith(".scale_weight")), None):
            raise ValueError(
                f"An add-on that the wrapper read itself has scaled FP8 weights ({shortened(scale)!r}), whose scales "
                "would be ignored. Use its 16-bit version, or a .safetensors file through extra_model."
            )
        # Otherwise the sampler installs its own linear layers, and block swap assigns `param.data`, which leaves a
        # quantized weight's payload behind.
        transformer.patched_linear = True
        return patcher

    def _merge_loras(self, patcher: Any, *args: Any, **kwargs: Any) -> Any:
        note_merged_keys(patcher)
        return self._function.__globals__["apply_lora"](patcher, *args, **kwargs)

    def _add_loras(self, patcher: Any, *args: Any, **kwargs: Any) -> Any:
        with patcher.model.diffusion_model._register_state_dict_hook(offer_names_to_loras):
            return self._function.__globals__["add_lora_weights"](patcher, *args, **kwargs)

    def _run(
        self,
        path: str,
        paths: Collection[str],
        read: Callable[[str], StateDict],
        inputs: dict[str, Any],
        replaced: dict[str, Any],
    ) -> Any:
        """Runs the loader with some of its globals `replaced`. It gets each of `paths` from `read`."""
        original = self._function
        ours, served = {_hide_gguf(each): each for each in paths}, set()

        def load_torch_file(name: str, device: torch.device | None = None, **kwargs: Any) -> StateDict:
            if name not in ours:
                return original.__globals__["load_torch_file"](name, device=device, **kwargs)
            served.add(ours[name])
            self.resting_device = device or self.resting_device
            # Sorted, as safetensors gives them: the loader takes the first key as a sample of the file's prefix.
            return dict(sorted(read(ours[name]).items()))

        inputs = inputs | {"model": _hide_gguf(inputs["model"])}
        if extras := inputs.get("extra_model"):
            inputs["extra_model"] = [extra | {"path": _hide_gguf(extra["path"])} for extra in extras]
        if multitalk := inputs.get("multitalk_model"):
            inputs["multitalk_model"] = multitalk | {"model_path": _hide_gguf(multitalk["model_path"])}
        folders = types.SimpleNamespace(**vars(original.__globals__["folder_paths"]))
        folders.get_full_path_or_raise = lambda *_: _hide_gguf(path)
        scope = original.__globals__ | replaced | {"load_torch_file": load_torch_file, "folder_paths": folders}
        private = types.FunctionType(original.__code__, scope, None, original.__defaults__, original.__closure__)
        private.__kwdefaults__ = original.__kwdefaults__
        (patcher,) = private(self._node(), quantization="disabled", **inputs)
        require(path in served, "its loader reads files in a new way")
        patcher.model["base_path"], patcher.model["model_name"] = path, self.inputs["model"]
        return patcher


def _hide_gguf(name: str) -> str:
    """The loader reads a file with this suffix by itself, and then refuses to mix it with other kinds."""
    return f"{name}.read" if name.endswith(".gguf") else name
