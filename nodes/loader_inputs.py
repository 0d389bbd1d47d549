"""What a loader's inputs ask for: files in ComfyUI's folders, and options."""

from collections.abc import Mapping
from typing import Any

from ..loaders.options import Options

NO_FILE = "none"
TEXT_ENCODER = "QuantLoaderTextEncoder"

# A node needs its first file. The others may be NO_FILE.
FILE_INPUTS = {
    "QuantLoaderModel": {"unet_name": "diffusion_models"},
    "QuantLoaderWanVideoModel": {"model": "diffusion_models"},
    "QuantLoaderCheckpoint": {"ckpt_name": "checkpoints"},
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
    return Options.from_inputs(inputs)
