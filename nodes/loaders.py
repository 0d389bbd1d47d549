"""The loaders for native graphs. Their inputs are named as the stock loaders' are."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import folder_paths
import nodes
from comfy_api.latest import io

from ..loaders.options import Options
from . import folders
from .runs import Reporter
from .widgets import CATEGORY, FORMAT_ALIASES, option_inputs, precise_steps_input, spare_layers_input

NO_FILE = "none"
MODEL, WAN_MODEL, CHECKPOINT = "QuantLoaderModel", "QuantLoaderWanVideoModel", "QuantLoaderCheckpoint"
TEXT_ENCODER = "QuantLoaderTextEncoder"
MUSUBI, MUSUBI_FORMAT = "QuantLoaderMusubiJit", "fp8-block"

# A node needs its first file. The others may be NO_FILE.
FILE_INPUTS = {
    MODEL: {"unet_name": "diffusion_models"},
    MUSUBI: {"unet_name": "diffusion_models"},
    WAN_MODEL: {"model": "diffusion_models"},
    CHECKPOINT: {"ckpt_name": "checkpoints"},
    TEXT_ENCODER: {
        "clip_name": "text_encoders",
        "clip_name2": "text_encoders",
        "clip_name3": "text_encoders",
        "clip_name4": "text_encoders",
        "ckpt_name": "checkpoints",
    },
}


def chosen_files(node: str, inputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The folder and the name of each file that the node will load."""
    (first, first_folder), *others = FILE_INPUTS[node].items()
    further = [(folder, inputs[name]) for name, folder in others if inputs.get(name, NO_FILE) != NO_FILE]
    return [(first_folder, inputs.get(first)), *further]


def chosen_options(node: str, inputs: Mapping[str, Any]) -> Options:
    if node == TEXT_ENCODER:
        return Options.from_inputs({"matmul": "exact", **inputs, "precise_steps": 0.0})  # It has no sampling steps.
    if node == MUSUBI:
        return Options(quantize=MUSUBI_FORMAT)
    return Options.from_inputs(inputs)


class _LoadedFiles:
    """Notices that any loaded file has been replaced, for a loader whose file name comes through a link.

    ComfyUI asks for a node's fingerprint before it computes links, so that node cannot tell which file is its own.
    """

    def __init__(self) -> None:
        self._fingerprints: dict[str, str] = {}
        self._replacements = 0

    def add(self, path: str) -> None:
        self._fingerprints.setdefault(path, *folders.fingerprints([path]))

    def times_replaced(self) -> int:
        now = dict(zip(self._fingerprints, folders.fingerprints(self._fingerprints), strict=True))
        if now != self._fingerprints:
            self._fingerprints = now
            self._replacements += 1
        return self._replacements


_loaded_files = _LoadedFiles()


def path_to_load(folder: str, name: str) -> str:
    path: str = folder_paths.get_full_path_or_raise(folder, name)
    _loaded_files.add(path)
    return path


def _file_input(name: str, folder: str, tooltip: str) -> Any:
    return io.Combo.Input(name, options=folders.list_files(folder), tooltip=tooltip)


def _further_file_input(name: str, folder: str, tooltip: str, advanced: bool = True) -> Any:
    files = [NO_FILE, *folders.list_files(folder)]
    return io.Combo.Input(name, options=files, default=NO_FILE, optional=True, advanced=advanced, tooltip=tooltip)


def _watch(reporter: Reporter, model: Any = None, clip: Any = None) -> None:
    from ..hosts.comfyui import uses

    if model is not None:
        reporter.watch("model", uses.module_of_model(model), partial(uses.after_sampling, model))
    if clip is not None:
        reporter.watch("clip", uses.module_of_clip(clip), partial(uses.when_encoding, clip))


class Loader(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> list[str] | int:
        """A file that has been written over or replaced loads again by itself."""
        files = chosen_files(cls.define_schema().node_id, inputs)
        if any(name is None for _, name in files):  # It comes through a link.
            return _loaded_files.times_replaced()
        return folders.fingerprints(filter(None, (folder_paths.get_full_path(*file) for file in files)))


class ModelLoader(Loader):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A model from the diffusion_models folder. Its format is detected for you."
        return io.Schema(
            node_id=MODEL,
            display_name="Load FP8/NVFP4 Model",
            search_aliases=["Load Diffusion Model", "UNET loader", "load quantized model", "GGUF", *FORMAT_ALIASES],
            category=CATEGORY,
            description="Loads an FP8, NVFP4, INT8 or GGUF diffusion model, in place of Load Diffusion Model.",
            inputs=[
                _file_input("unet_name", "diffusion_models", tooltip),
                *option_inputs(),
                precise_steps_input(),
                spare_layers_input(),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, unet_name: str, **options: Any) -> io.NodeOutput:
        from ..hosts.comfyui.loading import load_diffusion_model

        reporter = Reporter()
        with reporter.loading():
            model = load_diffusion_model(path_to_load("diffusion_models", unet_name), Options(**options))
        _watch(reporter, model)
        return io.NodeOutput(model)


class TextEncoderLoader(Loader):
    @classmethod
    def define_schema(cls) -> io.Schema:
        stock = (nodes.CLIPLoader, nodes.DualCLIPLoader)
        types = dict.fromkeys(name for loader in stock for name in loader.INPUT_TYPES()["required"]["type"][0])
        return io.Schema(
            node_id=TEXT_ENCODER,
            display_name="Load FP8/NVFP4 Text Encoder",
            search_aliases=["Load CLIP", "DualCLIPLoader", "load text encoder", *FORMAT_ALIASES],
            category=CATEGORY,
            description="Loads up to four text encoders in FP8, NVFP4 or INT8, in place of Load CLIP.",
            inputs=[
                _file_input("clip_name", "text_encoders", "A text encoder from the text_encoders folder."),
                io.Combo.Input("type", options=list(types), tooltip="The family of the model that you will prompt."),
                _further_file_input(
                    "clip_name2", "text_encoders", "A second text encoder, for models such as Flux.", advanced=False
                ),
                io.Combo.Input(
                    "device",
                    options=["default", "cpu"],
                    default="default",
                    optional=True,
                    advanced=True,
                    tooltip="cpu keeps the text encoder off the GPU: slower, but it takes no VRAM.",
                ),
                *option_inputs(matmul="exact"),  # T5's activations reach the thousands.
                _further_file_input("clip_name3", "text_encoders", "A third text encoder, for SD3 and HiDream."),
                _further_file_input("clip_name4", "text_encoders", "A fourth text encoder, for HiDream."),
                _further_file_input(
                    "ckpt_name", "checkpoints", "For LTX 2, with type ltxv: the checkpoint that goes with your Gemma."
                ),
                spare_layers_input(),
            ],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def execute(
        cls,
        clip_name: str,
        type: str,
        clip_name2: str = NO_FILE,
        device: str = "default",
        matmul: str = "exact",
        **options: Any,
    ) -> io.NodeOutput:
        from ..hosts.comfyui.loading import load_text_encoder

        inputs = options | {"clip_name": clip_name, "clip_name2": clip_name2, "matmul": matmul}
        reporter = Reporter()
        with reporter.loading():
            paths = [path_to_load(*file) for file in chosen_files(TEXT_ENCODER, inputs)]
            clip = load_text_encoder(paths, type, device == "cpu", chosen_options(TEXT_ENCODER, inputs))
        _watch(reporter, clip=clip)
        return io.NodeOutput(clip)


class CheckpointLoader(Loader):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "An all-in-one file from the checkpoints folder: model, text encoder and VAE."
        return io.Schema(
            node_id=CHECKPOINT,
            display_name="Load FP8/NVFP4 Checkpoint",
            search_aliases=["Load Checkpoint", "checkpoint loader", *FORMAT_ALIASES],
            category=CATEGORY,
            description="Loads an all-in-one checkpoint in FP8, NVFP4 or INT8, in place of Load Checkpoint.",
            inputs=[
                _file_input("ckpt_name", "checkpoints", tooltip),
                *option_inputs(),
                precise_steps_input(),
                spare_layers_input(),
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, ckpt_name: str, **options: Any) -> io.NodeOutput:
        from ..hosts.comfyui.loading import load_checkpoint

        reporter = Reporter()
        with reporter.loading():
            model, clip, vae = load_checkpoint(path_to_load("checkpoints", ckpt_name), Options(**options))
        _watch(reporter, model, clip)
        return io.NodeOutput(model, clip, vae)


NODES = [ModelLoader, TextEncoderLoader, CheckpointLoader]
