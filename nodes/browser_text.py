"""Text for the browser, which is not to learn where the server keeps its models."""

import os

import folder_paths

from ..loaders.errors import CheckpointError, shortened

FOLDERS = ("diffusion_models", "text_encoders", "checkpoints")


def without_folders(text: str) -> str:
    roots = {root for folder in (*FOLDERS, "loras") for root in folder_paths.get_folder_paths(folder)}
    roots.add(folder_paths.get_output_directory())
    for root in sorted(roots | set(map(os.path.realpath, roots)), key=len, reverse=True):
        text = text.replace(os.path.join(root, ""), "").replace(root, os.path.basename(root))
    return text


def error_fields(error: Exception) -> dict[str, str]:
    """What a card's red box shows."""
    if not isinstance(error, CheckpointError):
        return {"cause": f"It failed to load: {shortened(without_folders(str(error)), 1000)}", "remedy": ""}
    place = os.path.basename(error.path) + (f", layer {shortened(error.layer)}" if error.layer else "")
    cause = f"{place}: {shortened(without_folders(error.cause), 1000)}"
    return {"cause": cause, "remedy": without_folders(error.remedy)}
