"""Names that a model's file cannot have. Imports nothing heavy, since the nodes use it as ComfyUI starts.

Checks the name of the file to write, before any work is done.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..loaders.files.shard_names import ShardName
from ..loaders.files.shards import MODEL_SUFFIXES, read_headers
from .write import refuse_existing

_DEVICE = re.compile(r"(?:con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[\d¹²³]) *(?:\..*)?", re.IGNORECASE)


def refuse_windows_name(name: str) -> None:
    """For one file or folder. Windows takes some names for devices, whatever follows their first dot."""
    if _DEVICE.fullmatch(name) or name.endswith((".", " ")):
        raise ValueError(f"Windows allows no file or folder named {name!r}. Choose another name.")


def is_shard_name(name: str) -> bool:
    shard = ShardName.parse(name)
    return shard is not None and int(shard.total) > 1


def _files_of(path: Path) -> list[Path]:
    """A LoRA for the host may be a pickle, which has no header."""
    is_pickle = path.is_file() and path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin")
    return [path] if is_pickle else list(read_headers(path))


def check_destination(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    real = Path(os.path.realpath(path))  # "new/../source" names no file yet, but will once its folders are made.
    if real.is_file() and any(real.samefile(file) for each in inputs for file in _files_of(each)):
        raise ValueError(f"{path} is one of this conversion's inputs. Choose another name for the output.")
    refuse_existing(path, overwrite)
    if path.suffix.lower() not in MODEL_SUFFIXES:
        raise ValueError(f"{path} must end in .safetensors, or ComfyUI will not read it.")
    if is_shard_name(path.name):
        raise ValueError(f"{path} is named like one part of several, so it would not load. Choose another name.")
    if sys.platform == "win32":
        refuse_windows_name(path.name)
