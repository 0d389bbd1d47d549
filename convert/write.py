"""Writing a safetensors file a tensor at a time, under a name that it takes only once it is whole."""

from __future__ import annotations

import itertools
import json
import math
import os
import secrets
import shutil
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, BinaryIO

import torch
from safetensors.torch import save

from ..loaders.files.shard_names import ShardName
from ..loaders.files.shards import MODEL_SUFFIXES, read_headers
from ..loaders.report import size_text
from .recipe import refuse_windows_name

TAKEN_NAME_REMEDY = "Choose another name, or turn on overwrite (--overwrite)."

_PARTIAL = ".quantloader-partial"  # No model list shows it.


def _lock(file: BinaryIO) -> None:
    """Marks a file as in use until its process ends. Windows does that itself, by refusing to delete an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    """Frees the space that killed conversions left."""
    for path in folder.glob(f"*{_PARTIAL}"):
        with suppress(OSError):
            with open(path, "r+b") as file:
                _lock(file)
            path.unlink()


def _partial_name(path: Path) -> Path:
    return path.with_name(f"{path.stem[:40]}.{secrets.token_hex(4)}{_PARTIAL}")


def refuse_existing(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name the file to write.")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} already exists. {TAKEN_NAME_REMEDY}")


def _is_shard_name(name: str) -> bool:
    shard = ShardName.parse(name)
    return shard is not None and int(shard.total) > 1


def _files_of(path: Path) -> list[Path]:
    """A LoRA for the host may be a pickle, which has no header."""
    is_pickle = path.is_file() and path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin")
    return [path] if is_pickle else list(read_headers(path))


def check_destination(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    """Refuses a name that is taken or that would not load, before any work is done."""
    real = Path(os.path.realpath(path))  # "new/../source" names no file yet, but will once its folders are made.
    if real.is_file() and any(real.samefile(file) for each in inputs for file in _files_of(each)):
        raise ValueError(f"{path} is one of this conversion's inputs. Choose another name for the output.")
    refuse_existing(path, overwrite)
    if path.suffix.lower() not in MODEL_SUFFIXES:
        raise ValueError(f"{path} must end in .safetensors, or ComfyUI will not read it.")
    if _is_shard_name(path.name):
        raise ValueError(f"{path} is named like one part of several, so it would not load. Choose another name.")
    if sys.platform == "win32":
        refuse_windows_name(path.name)


def _keep_beside(temporary: Path, path: Path) -> OSError:
    """Keeps the finished work under a name that is free."""
    names = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))
    other = next(name for name in names if not os.path.lexists(name))
    os.rename(temporary, other)
    return OSError(
        f"{path} is in use and cannot be replaced, so the new file is {other.name}, beside it. "
        "Load that one, or close the program that has the old one loaded, and rename it."
    )


def _replace(temporary: Path, path: Path) -> None:
    """Windows neither replaces nor deletes a file that is mapped, as a loaded model is. It may still rename one."""
    try:
        os.replace(temporary, path)
        return
    except PermissionError:
        if not path.is_file():
            raise
    aside = _partial_name(path)  # A later conversion deletes it, once the model is unloaded.
    try:
        os.rename(path, aside)
    except PermissionError:
        raise _keep_beside(temporary, path) from None
    try:
        os.replace(temporary, path)
    except BaseException:
        os.rename(aside, path)
        raise
    with suppress(OSError):
        aside.unlink()


@contextmanager
def atomic_file(path: Path, nbytes: int, overwrite: bool) -> Iterator[BinaryIO]:
    """Yields a temporary file for up to `nbytes`, which takes the name `path` if the block ends well."""
    refuse_existing(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    if (free := shutil.disk_usage(path.parent).free) < nbytes:
        raise OSError(f"{path} needs {size_text(nbytes)}, but only {size_text(free)} is free. Make room on that disk.")
    temporary = _partial_name(path)
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):  # Some network drives have no locks. Then nobody can take the file for abandoned.
                _lock(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            refuse_existing(path, overwrite)
            if sys.platform == "win32":  # It renames no open file. Elsewhere, the lock must last until the rename.
                file.close()
            _replace(temporary, path)
    except OSError as error:
        if error.errno is None:
            raise
        remedy = "Check that the disk has room, that you may write there, and that no program has the file open."
        raise OSError(f"{path} was not written: {error.strerror}. {remedy}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


_LONGEST_DTYPE_NAME = "F8_E4M3FNUZ"
_ALIGNMENT = 16
_SPOOL_BYTES = 1 << 24


def _json(value: Any) -> bytes:
    """Escapes would make a header of other scripts than Latin twice as long as the source's."""
    return json.dumps(value, separators=(",", ":"), sort_keys=True, ensure_ascii=False).encode(errors="replace")


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    sample = save({"": torch.empty(1, dtype=dtype, device="cpu")})
    return json.loads(sample[8 : -dtype.itemsize])[""]["dtype"]


def header_room(shapes: Mapping[str, Sequence[int]], metadata: Mapping[str, str], data_bytes: int) -> int:
    """Enough bytes for the header of a file with at most these tensors, none with longer axes."""
    largest = {"dtype": _LONGEST_DTYPE_NAME, "data_offsets": [data_bytes, data_bytes]}
    entries = {key: largest | {"shape": list(shape)} for key, shape in shapes.items()}
    return -(-(8 + len(_json(entries | {"__metadata__": metadata}))) // 64) * 64


class Writer:
    """safetensors' own writer needs every tensor in memory at once, and this one only the current one.

    The header goes in last, into the room left for it, so an unfinished file is never a valid one.

    The format allows no gaps, yet loaders that map a file need each tensor aligned. So tensors of awkward sizes,
    mostly scalars, wait in spools and end the file, those with the widest elements first.
    """

    def __init__(self, file: IO[bytes], room: int, folder: Path) -> None:
        self._file, self._room = file, room
        self._stack = ExitStack()
        self._spools: dict[int, IO[bytes]] = {
            size: self._stack.enter_context(SpooledTemporaryFile(_SPOOL_BYTES, dir=str(folder)))  # noqa: SIM115
            for size in (8, 4, 2, 1)
        }
        self._entries: dict[str, tuple[IO[bytes], int, int, dict[str, Any]]] = {}
        file.write(bytes(room))

    def close(self) -> None:
        self._stack.close()

    def add(self, key: str, tensor: torch.Tensor) -> None:
        self.add_chunks(key, tensor.dtype, tensor.shape, [tensor])

    def add_chunks(self, key: str, dtype: torch.dtype, shape: Sequence[int], chunks: Iterable[torch.Tensor]) -> None:
        if key in self._entries:
            raise ValueError(f"The source has a tensor named {key}, a name that the new format needs for a scale.")
        nbytes = math.prod(shape) * dtype.itemsize
        target = self._spools[dtype.itemsize] if nbytes % _ALIGNMENT else self._file
        self._entries[key] = target, target.tell(), nbytes, {"dtype": _dtype_name(dtype), "shape": list(shape)}
        for chunk in chunks:
            if chunk.numel():
                target.write(chunk.contiguous().view(-1).view(torch.uint8).numpy().data)

    def finish(self, metadata: Mapping[str, str]) -> None:
        starts = {self._file: -self._room}
        for spool in self._spools.values():
            starts[spool] = self._file.tell() - self._room
            spool.seek(0)
            shutil.copyfileobj(spool, self._file)
        header: dict[str, Any] = {"__metadata__": metadata}
        for key, (target, offset, nbytes, entry) in self._entries.items():
            header[key] = entry | {"data_offsets": [starts[target] + offset, starts[target] + offset + nbytes]}
        text = _json(header).ljust(self._room - 8)
        if len(text) > self._room - 8:
            raise RuntimeError("The header outgrew the room left for it. Please report this.")
        self._file.seek(0)
        self._file.write(struct.pack("<Q", len(text)) + text)
