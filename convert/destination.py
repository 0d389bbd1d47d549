"""Checks the name of the file to write, before any work is done."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..loaders.files.shards import MODEL_SUFFIXES, read_headers
from .atomic import refuse_existing
from .file_names import is_shard_name, refuse_windows_name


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
