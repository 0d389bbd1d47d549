"""A model's files as one table of tensors. They stay open, and nothing is read until a tensor is asked for."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from pathlib import Path

import torch

from ..errors import CheckpointError
from .header import ASK_AUTHOR, E8M0, F4, Entry
from .held import HeldFile, unreadable
from .shards import read_headers

# Smaller tensors are read, since each mapping holds one of a process's few file handles.
_LEAST_MAPPED_BYTES = 64 << 20

OpenFile = Callable[[Path], dict[str, torch.Tensor] | None]


def _map_tensor(file: HeldFile, entry: Entry) -> torch.Tensor:
    """By itself: Linux refuses to map more than RAM plus swap, and Windows charges a mapping to the page file."""
    skip = entry.offset % mmap.ALLOCATIONGRANULARITY
    view = mmap.mmap(file.handle.fileno(), skip + entry.nbytes, access=mmap.ACCESS_COPY, offset=entry.offset - skip)
    return torch.frombuffer(view, dtype=entry.dtype, offset=skip).view(entry.shape)


def _read_tensor(file: HeldFile, entry: Entry) -> torch.Tensor:
    tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    if entry.nbytes:
        file.read_into(tensor.view(-1).view(torch.uint8).numpy().data, entry.offset)
    return tensor


class ModelFiles:
    """Each tensor is read into memory of its own, so that nothing that happens to the file later can change it.

    Two kinds of caller get views of the file instead, and must call `check_unchanged` before they trust them: a host
    that maps each file with `open_file`, and one that `streams`, for which each large tensor is mapped by itself.
    """

    def __init__(self, path: Path, open_file: OpenFile | None = None, *, streams: bool = False) -> None:
        headers = read_headers(path)
        self.path = path
        self.files = list(headers)
        self.held = {file: header.file for file, header in headers.items()}
        self.stamps = tuple(file.stamp for file in self.held.values())
        self.file_bytes = sum(stamp.size for stamp in self.stamps)
        self.shard_metadata = [header.metadata for header in headers.values()]
        self.metadata = {key: value for metadata in reversed(self.shard_metadata) for key, value in metadata.items()}
        self.entries: dict[str, Entry] = {}
        for header in headers.values():
            for key, entry in header.entries.items():
                first = self.entries.setdefault(key, entry)
                if first is not entry and not key.endswith("scaled_fp8"):
                    cause = f"Both {first.file.name} and {entry.file.name} hold this tensor."
                    raise CheckpointError(path, cause, "Download all shards from the same version of the model.", key)
        if not self.entries:
            raise CheckpointError(path, "It holds no tensors.", ASK_AUTHOR)
        self._open_file = None if streams else open_file
        self._may_map = streams or open_file is not None
        self._mapped: dict[Path, dict[str, torch.Tensor]] = {}

    def close(self) -> None:
        for file in self.held.values():
            file.close()

    def _map_with_host(self, file: HeldFile) -> dict[str, torch.Tensor]:
        """A host opens a file by its name, so what it maps counts only while that name leads to our file."""
        if self._open_file is None or not file.still_has_its_name():
            return {}
        tensors = self._open_file(file.path)
        return tensors if tensors and file.still_has_its_name() else {}

    def _load(self, file: HeldFile, entry: Entry) -> torch.Tensor:
        if entry.file not in self._mapped:
            self._mapped[entry.file] = self._map_with_host(file)
        if entry.key in self._mapped[entry.file]:
            return self._mapped[entry.file][entry.key]
        if self._may_map and entry.nbytes >= _LEAST_MAPPED_BYTES and entry.offset % entry.dtype.itemsize == 0:
            return _map_tensor(file, entry)
        return _read_tensor(file, entry)

    def tensor(self, entry: Entry) -> torch.Tensor:
        """It may be a view of the file, and must then never be written to."""
        file = self.held[entry.file]
        file.check_unchanged()
        try:
            tensor = self._load(file, entry)
        except OSError as error:
            raise unreadable(entry.file, error) from None
        except (RuntimeError, MemoryError) as error:  # The first is torch's way to say that memory has run out.
            cause = f"It is too large for the free memory ({error})."
            remedy = "Close other programs, enlarge the page file or swap, or use a smaller version of the model."
            raise CheckpointError(entry.file, cause, remedy) from None
        if entry.type_name in (E8M0, F4):
            tensor = tensor.view(torch.uint8)
        if tensor.dtype != entry.dtype or tensor.shape != entry.shape:
            raise file.changed()
        return tensor

    def read_bytes(self, entry: Entry, limit: int, skip: int = 0) -> bytearray:
        """Up to `limit` bytes of a tensor, without mapping the file, which Windows charges in full."""
        return self.held[entry.file].read(entry.offset + skip, max(0, min(limit, entry.nbytes - skip)))

    def sample(self, entry: Entry, limit: int, skip: int = 0) -> torch.Tensor:
        """`read_bytes` of a tensor that is not empty, as flat uint8."""
        return torch.frombuffer(self.read_bytes(entry, limit, skip), dtype=torch.uint8)
