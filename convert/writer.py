"""Writes a safetensors file a tensor at a time. The library's own writer needs them all in memory."""

from __future__ import annotations

import json
import math
import shutil
import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import torch
from safetensors.torch import save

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
    """The header goes in last, into the room left for it, so an unfinished file is never a valid one.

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
