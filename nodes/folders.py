"""The files that nodes list, and names from a node as paths that stay inside ComfyUI's folders."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import folder_paths

from ..convert.recipe import refuse_windows_name
from ..loaders.errors import shortened
from ..loaders.files import shard_names
from ..loaders.files.stamps import FileStamp

SUFFIX = ".safetensors"
MODEL_FOLDERS = ("diffusion_models", "text_encoders", "checkpoints")
INPUT_FOLDERS = (*MODEL_FOLDERS, "loras")

_MAIN_FOLDER, *_OTHER_FOLDERS = MODEL_FOLDERS
_GGUF = ".gguf"
_OUTPUT_FOLDERS = {"text_encoders": "clip"}  # The one in output/ that ComfyUI lists text encoders from.
_NOT_IN_A_NAME = re.compile(r'[<>:"|?*\x00-\x1f]')
_GENERIC_NAME = re.compile(r"(?:(?:diffusion_)?pytorch_)?model(?:\.\w+)?|consolidated")
_times_missing: Counter[Path] = Counter()


class NotListedError(FileNotFoundError):
    def __init__(self, folder: str, name: object) -> None:
        self.cause = f"{shortened(str(name))} is not in ComfyUI's {shortened(folder)} folder."
        self.remedy = "Put it there and press R to refresh the lists, or pick another file."
        super().__init__(f"{self.cause} {self.remedy}")


def list_files(folder: str) -> list[str]:
    """ComfyUI's own list, and for diffusion models the GGUF files too, which its own nodes must not be offered."""
    names = set(folder_paths.get_filename_list(folder))
    if folder == _MAIN_FOLDER:
        for root in folder_paths.get_folder_paths(folder):
            found, _ = folder_paths.recursive_search(root, excluded_dir_names=[".git"])
            names.update(folder_paths.filter_files_extensions(found, [_GGUF]))
    return sorted(names)


def listed_path(folder: str, name: Any) -> str:
    """Only a name from the list becomes a path."""
    is_listed = folder in MODEL_FOLDERS and name in list_files(folder)
    path = folder_paths.get_full_path(folder, name) if is_listed else None
    if path is None:
        raise NotListedError(folder, name)
    return str(path)


def paths_named_in(values: Iterable[Any]) -> set[str]:
    """The models and LoRAs among the values of any nodes' widgets."""
    suffixes = (*folder_paths.supported_pt_extensions, _GGUF)
    names = [_split_label(value)[1] for value in values if isinstance(value, str)]
    names = [name for name in names if name.lower().endswith(suffixes)]
    paths = {folder_paths.get_full_path(folder, name) for folder in INPUT_FOLDERS for name in names}
    return {path for path in paths if path is not None}


def fingerprints(paths: Iterable[str]) -> list[str]:
    """Each changes when its file, or another shard of it, is written over or replaced."""
    from ..loaders.files.shards import fingerprint

    return [fingerprint(path) for path in paths]


def model_names() -> list[str]:
    """Convert's list, in which a file that is no diffusion model is labelled with its folder."""
    others = [f"{name} [{folder}]" for folder in _OTHER_FOLDERS for name in list_files(folder)]
    return [*list_files(_MAIN_FOLDER), *others]


def _split_label(model_name: str) -> tuple[str, str]:
    folder = next((folder for folder in _OTHER_FOLDERS if model_name.endswith(f" [{folder}]")), _MAIN_FOLDER)
    return folder, model_name.removesuffix(f" [{folder}]")


def find_model(model_name: str) -> tuple[str, str]:
    """The path of one of `model_names`, and the folder in output/ that the same loaders list."""
    folder, name = _split_label(model_name)
    return listed_path(folder, name), _OUTPUT_FOLDERS.get(folder, folder)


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
