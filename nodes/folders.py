"""Names typed into a node, as paths that stay inside ComfyUI's folders."""

import os
import re
from collections import Counter
from pathlib import Path, PureWindowsPath

import folder_paths

from ..convert.destination import refuse_windows_name
from ..loaders.files import shard_names
from ..loaders.files.stamps import FileStamp
from .previews import listed_path

SUFFIX = ".safetensors"

_MAIN_FOLDER, *_OTHER_FOLDERS = "diffusion_models", "text_encoders", "checkpoints"
_OUTPUT_FOLDERS = {"text_encoders": "clip"}  # The one in output/ that ComfyUI lists text encoders from.
_NOT_IN_A_NAME = re.compile(r'[<>:"|?*\x00-\x1f]')
_GENERIC_NAME = re.compile(r"(?:(?:diffusion_)?pytorch_)?model(?:\.\w+)?|consolidated")
_times_missing: Counter[Path] = Counter()


def model_names() -> list[str]:
    others = [f"{name} [{folder}]" for folder in _OTHER_FOLDERS for name in folder_paths.get_filename_list(folder)]
    return [*folder_paths.get_filename_list(_MAIN_FOLDER), *others]


def find_model(model_name: str) -> tuple[str, str]:
    """The path of one of `model_names`, and the folder in output/ that the same loaders list."""
    folder = next((folder for folder in _OTHER_FOLDERS if model_name.endswith(f" [{folder}]")), _MAIN_FOLDER)
    path = listed_path(folder, model_name.removesuffix(f" [{folder}]"))
    return path, _OUTPUT_FOLDERS.get(folder, folder)


def _name_parts(model_name: str) -> tuple[str, ...]:
    listed = PureWindowsPath(model_name)  # A label such as " [checkpoints]" goes with the suffix.
    return *listed.parent.parts, shard_names.model_name(listed.stem)


def short_name(model_name: str) -> str:
    """For naming a copy. It starts with the model's subfolders if its own name does not tell it from others."""
    parts = _name_parts(model_name)
    namesakes = {other for other in map(_name_parts, model_names()) if other[-1] == parts[-1]}
    if len(namesakes) > 1 or _GENERIC_NAME.fullmatch(parts[-1]):
        return "_".join(parts)
    return parts[-1]


def in_output(name: str, folder: str = "") -> Path:
    """A safetensors file in that folder of output/."""
    home = Path(folder_paths.get_output_directory(), folder)
    relative = PureWindowsPath(name.strip().removesuffix(SUFFIX) + SUFFIX)  # It splits at both kinds of slash.
    path = home.joinpath(*relative.parts)
    plain = not relative.anchor and ".." not in relative.parts and not _NOT_IN_A_NAME.search(name)
    if not plain or relative.name == SUFFIX or not Path(os.path.realpath(path.parent)).is_relative_to(home.resolve()):
        raise ValueError(f"{name!r} is not a file name inside {home}. Use a plain name, with a subfolder if you like.")
    for part in relative.parts:  # On every system, since workflows travel.
        refuse_windows_name(part)
    return path


def new_model(name: str, folder: str) -> tuple[Path, str]:
    """The path for a new model in that folder of output/, and the name under which loaders will list it."""
    path = in_output(name, folder)
    listed = os.path.relpath(path, Path(folder_paths.get_output_directory(), folder))
    other = folder_paths.get_full_path(folder, listed)
    if other is not None and not (path.exists() and path.samefile(other)):
        raise ValueError(f"{other} has the same name, so loaders would not find the new file. Choose another name.")
    return path, listed


def state_of(path: Path) -> FileStamp | int:
    """For the fingerprint of a node that writes this file. While it is missing, no state comes twice."""
    if stamp := FileStamp.at(path):
        return stamp
    _times_missing[path] += 1
    return _times_missing[path]


def unused_name(prefix: str) -> str:
    """The first numbered name with this prefix that output/ does not have."""
    number = 1
    while in_output(name := f"{prefix.strip()}_{number:05}{SUFFIX}").exists():
        number += 1
    return name
