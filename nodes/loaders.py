"""The loaders for native graphs. Their inputs are named as the stock loaders' are."""

from functools import partial
from typing import Any

import folder_paths
import nodes
from comfy_api.latest import io

from ..loaders.options import Options
from .last_runs import Record, recording
from .loaded_files import loaded_files
from .loader_inputs import CHECKPOINT, MODEL, NO_FILE, TEXT_ENCODER, chosen_files, chosen_options, file_fingerprints
from .widgets import CATEGORY, option_inputs, precise_steps_input


def _file_input(name: str, folder: str, tooltip: str) -> Any:
    return io.Combo.Input(name, options=folder_paths.get_filename_list(folder), tooltip=tooltip)


def _further_file_input(name: str, folder: str, tooltip: str, advanced: bool = True) -> Any:
    files = [NO_FILE, *folder_paths.get_filename_list(folder)]
    return io.Combo.Input(name, options=files, default=NO_FILE, optional=True, advanced=advanced, tooltip=tooltip)


def _watch(record: Record, model: Any = None, clip: Any = None) -> None:
    from ..hosts.comfyui import uses

    if model is not None:
        record.watch("model", uses.module_of_model(model), partial(uses.after_sampling, model))
    if clip is not None:
        record.watch("clip", uses.module_of_clip(clip), partial(uses.when_encoding, clip))


class Loader(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> list[str] | int:
        """A file that has been written over or replaced loads again by itself."""
        node = cls.define_schema().node_id
        if any(name is None for _, name in chosen_files(node, inputs)):  # It comes through a link.
            return loaded_files.times_replaced()
        return file_fingerprints(node, inputs)


class ModelLoader(Loader):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A model from the diffusion_models folder. Its format is detected for you."
        return io.Schema(
            node_id=MODEL,
            display_name="Load FP8/NVFP4 Model",
            search_aliases=["Load Diffusion Model", "UNET loader", "load quantized model"],
            category=CATEGORY,
            description="Loads a diffusion model in any FP8 or NVFP4 format, in place of Load Diffusion Model.",
            inputs=[_file_input("unet_name", "diffusion_models", tooltip), *option_inputs(), precise_steps_input()],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, unet_name: str, **options: Any) -> io.NodeOutput:
        from ..hosts.comfyui.loading import load_diffusion_model

        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        with recording(MODEL, {"unet_name": unet_name}) as record:
            model = load_diffusion_model(path, Options(**options))
        _watch(record, model)
        return io.NodeOutput(model)


class TextEncoderLoader(Loader):
    @classmethod
    def define_schema(cls) -> io.Schema:
        stock = (nodes.CLIPLoader, nodes.DualCLIPLoader)
        types = dict.fromkeys(name for loader in stock for name in loader.INPUT_TYPES()["required"]["type"][0])
        return io.Schema(
            node_id=TEXT_ENCODER,
            display_name="Load FP8/NVFP4 Text Encoder",
            search_aliases=["Load CLIP", "DualCLIPLoader", "load text encoder"],
            category=CATEGORY,
            description="Loads up to four text encoders in any FP8 or NVFP4 format, in place of Load CLIP.",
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
                    tooltip="cpu keeps the text encoder off the graphics card: slower, but it takes no VRAM.",
                ),
                *option_inputs(matmul="exact"),  # T5's activations reach the thousands.
                _further_file_input("clip_name3", "text_encoders", "A third text encoder, for SD3 and HiDream."),
                _further_file_input("clip_name4", "text_encoders", "A fourth text encoder, for HiDream."),
                _further_file_input(
                    "ckpt_name", "checkpoints", "For LTX 2, with type ltxv: the checkpoint that goes with your Gemma."
                ),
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
        paths = [folder_paths.get_full_path_or_raise(*file) for file in chosen_files(TEXT_ENCODER, inputs)]
        with recording(TEXT_ENCODER, inputs) as record:
            clip = load_text_encoder(paths, type, device == "cpu", chosen_options(TEXT_ENCODER, inputs))
        _watch(record, clip=clip)
        return io.NodeOutput(clip)


class CheckpointLoader(Loader):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "An all-in-one file from the checkpoints folder: model, text encoder and VAE."
        return io.Schema(
            node_id=CHECKPOINT,
            display_name="Load FP8/NVFP4 Checkpoint",
            search_aliases=["Load Checkpoint", "checkpoint loader"],
            category=CATEGORY,
            description="Loads an all-in-one checkpoint in any FP8 or NVFP4 format, in place of Load Checkpoint.",
            inputs=[_file_input("ckpt_name", "checkpoints", tooltip), *option_inputs(), precise_steps_input()],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, ckpt_name: str, **options: Any) -> io.NodeOutput:
        from ..hosts.comfyui.loading import load_checkpoint

        path = folder_paths.get_full_path_or_raise("checkpoints", ckpt_name)
        with recording(CHECKPOINT, {"ckpt_name": ckpt_name}) as record:
            model, clip, vae = load_checkpoint(path, Options(**options))
        _watch(record, model, clip)
        return io.NodeOutput(model, clip, vae)


NODES = [ModelLoader, TextEncoderLoader, CheckpointLoader]
