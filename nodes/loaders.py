"""The loaders for native graphs. Their inputs are named as the stock loaders' are."""

from typing import Any

import folder_paths
import nodes
from comfy_api.latest import io

from ..loaders.options import Options
from .widgets import CATEGORY, option_inputs

_NO_FILE = "none"


def _file_input(name: str, folder: str, tooltip: str) -> Any:
    return io.Combo.Input(name, options=folder_paths.get_filename_list(folder), tooltip=tooltip)


class ModelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A model from the diffusion_models folder. Its format is detected for you."
        return io.Schema(
            node_id="QuantLoaderModel",
            display_name="Load FP8/NVFP4 Model",
            category=CATEGORY,
            description="Loads a diffusion model in any FP8 or NVFP4 format, in place of Load Diffusion Model.",
            inputs=[_file_input("unet_name", "diffusion_models", tooltip), *option_inputs()],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, unet_name: str, **options: str) -> io.NodeOutput:
        from ..loaders.hosts.comfyui.loading import load_diffusion_model

        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        return io.NodeOutput(load_diffusion_model(path, Options(**options)))


class TextEncoderLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        stock = (nodes.CLIPLoader, nodes.DualCLIPLoader)
        types = dict.fromkeys(name for loader in stock for name in loader.INPUT_TYPES()["required"]["type"][0])
        return io.Schema(
            node_id="QuantLoaderTextEncoder",
            display_name="Load FP8/NVFP4 Text Encoder",
            category=CATEGORY,
            description="Loads one or two text encoders in any FP8 or NVFP4 format, in place of Load CLIP.",
            inputs=[
                _file_input("clip_name", "text_encoders", "A text encoder from the text_encoders folder."),
                io.Combo.Input("type", options=list(types), tooltip="The family of the model that you will prompt."),
                io.Combo.Input(
                    "clip_name2",
                    options=[_NO_FILE, *folder_paths.get_filename_list("text_encoders")],
                    default=_NO_FILE,
                    optional=True,
                    tooltip="A second text encoder, for models that take two, such as Flux.",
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
            ],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def execute(
        cls,
        clip_name: str,
        type: str,
        clip_name2: str = _NO_FILE,
        device: str = "default",
        matmul: str = "exact",
        **options: str,
    ) -> io.NodeOutput:
        from ..loaders.hosts.comfyui.loading import load_text_encoder

        names = [name for name in (clip_name, clip_name2) if name != _NO_FILE]
        paths = [folder_paths.get_full_path_or_raise("text_encoders", name) for name in names]
        return io.NodeOutput(load_text_encoder(paths, type, device == "cpu", Options(matmul, **options)))


class CheckpointLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "An all-in-one file from the checkpoints folder: model, text encoder and VAE."
        return io.Schema(
            node_id="QuantLoaderCheckpoint",
            display_name="Load FP8/NVFP4 Checkpoint",
            category=CATEGORY,
            description="Loads an all-in-one checkpoint in any FP8 or NVFP4 format, in place of Load Checkpoint.",
            inputs=[_file_input("ckpt_name", "checkpoints", tooltip), *option_inputs()],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, ckpt_name: str, **options: str) -> io.NodeOutput:
        from ..loaders.hosts.comfyui.loading import load_checkpoint

        path = folder_paths.get_full_path_or_raise("checkpoints", ckpt_name)
        return io.NodeOutput(*load_checkpoint(path, Options(**options)))


NODES = [ModelLoader, TextEncoderLoader, CheckpointLoader]
