"""What stands in for the loaders of ComfyUI-QuantOps, ComfyUI-musubi and ComfyUI-GGUF where those are not installed.

Their format, backend and block size widgets have no counterpart, since we read all that from the file.
"""

from typing import Any

import folder_paths
import nodes
from comfy_api.latest import io

from ..loaders.files.stamps import FileStamp
from .loaders import MUSUBI, MUSUBI_FORMAT, Loader, ModelLoader
from .widgets import CATEGORY

_NO_LORA = "none"


class MusubiLoader(Loader):
    """A replacement maps one node to one node, and mapping this one to the plain loader would drop its LoRA."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=MUSUBI,
            display_name="Load Model as FP8, with LoRA (from Musubi)",
            category=CATEGORY,
            description="Stands in for Musubi UNET JustInTime Loader. In new workflows, use Load FP8/NVFP4 Model.",
            is_deprecated=True,  # Keeps it out of the node search.
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=folder_paths.get_filename_list("diffusion_models"),
                    tooltip="A 16-bit model from the diffusion_models folder. It is shrunk to FP8 while it loads.",
                ),
                io.Combo.Input(
                    "lora_name",
                    options=[_NO_LORA, *folder_paths.get_filename_list("loras")],
                    tooltip="A LoRA to apply at full strength.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        """Its LoRA's file counts too."""
        name = inputs.get("lora_name")
        lora = folder_paths.get_full_path("loras", name) if name else None
        return super().fingerprint_inputs(**inputs), lora and repr(FileStamp.at(lora))

    @classmethod
    def execute(cls, unet_name: str, lora_name: str) -> io.NodeOutput:
        model = ModelLoader.execute(unet_name, quantize=MUSUBI_FORMAT).result[0]
        if lora_name == _NO_LORA:
            return io.NodeOutput(model)
        return io.NodeOutput(*nodes.LoraLoaderModelOnly().load_lora_model_only(model, lora_name, 1.0))


def _replacement(old: str, new: str, widgets: dict[str, str | None], outputs: int = 1) -> Any:
    """`widgets` maps the old node's first widgets, in their order, to the new node's."""
    return io.NodeReplace(
        new_node_id=new,
        old_node_id=old,
        old_widget_ids=list(widgets),
        input_mapping=[{"old_id": old_id, "new_id": new_id} for old_id, new_id in widgets.items() if new_id],
        output_mapping=[{"old_idx": index, "new_idx": index} for index in range(outputs)],
    )


# Every release of QuantOps has these widgets first. The ones after them have changed several times.
_QUANTOPS: list[tuple[str, str, dict[str, str | None], int]] = [
    ("QuantizedUNETLoader", "QuantLoaderModel", {"unet_name": "unet_name"}, 1),
    ("QuantizedModelLoader", "QuantLoaderCheckpoint", {"ckpt_name": "ckpt_name"}, 3),
    ("QuantizedCLIPLoader", "QuantLoaderTextEncoder", {"clip_name": "clip_name", "type": "type"}, 1),
    (
        "QuantizedDualCLIPLoader",
        "QuantLoaderTextEncoder",
        {"text_encoder1": "clip_name", "text_encoder2": "clip_name2", "type": "type"},
        1,
    ),
]

REPLACEMENTS = [
    *(
        _replacement(old + variant, new, widgets, outputs)
        for old, new, widgets, outputs in _QUANTOPS
        for variant in ("", "Simple")
    ),
    _replacement("EfficientVAELoader", "VAELoader", {"vae_name": "vae_name"}),
    _replacement("QuantizedVAELoader", "VAELoader", {"vae_name": "vae_name"}),
    _replacement("UnetLoaderGGUF", "QuantLoaderModel", {"unet_name": "unet_name"}),
    _replacement("UnetLoaderGGUFAdvanced", "QuantLoaderModel", {"unet_name": "unet_name"}),
    _replacement("MusubiUNETLoader", "QuantLoaderModel", {"unet_name": "unet_name"}),
    _replacement(
        "MusubiUNETJitLoader",
        MUSUBI,
        {"unet_name": "unet_name", "weight_dtype": None, "block_size": None, "lora_name": "lora_name"},
    ),
]
NODES = [MusubiLoader]
