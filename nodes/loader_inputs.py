"""What a loader's inputs ask for: files in ComfyUI's folders, and options."""

from collections.abc import Mapping
from typing import Any

import folder_paths

from ..loaders.options import Options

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


def file_paths(node: str, inputs: Mapping[str, Any]) -> list[str]:
    """Of those that are named and exist."""
    named = chosen_files(node, inputs)
    paths = [folder_paths.get_full_path(folder, name) for folder, name in named if isinstance(name, str)]
    return [path for path in paths if path is not None]


def file_fingerprints(node: str, inputs: Mapping[str, Any]) -> list[str]:
    """They change when one of the node's files is written over or replaced."""
    from ..loaders.files.shards import fingerprint

    return [fingerprint(path) for path in file_paths(node, inputs)]


def chosen_options(node: str, inputs: Mapping[str, Any]) -> Options:
    if node == TEXT_ENCODER:
        return Options.from_inputs({"matmul": "exact", **inputs, "precise_steps": 0.0})  # It has no sampling steps.
    if node == MUSUBI:
        return Options(quantize=MUSUBI_FORMAT)
    return Options.from_inputs(inputs)
