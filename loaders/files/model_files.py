"""A model's files as one table of tensors. They stay open, and nothing is read until a tensor is asked for."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from .header import ASK_AUTHOR, E8M0, F4, Entry
from .held import HeldFile, unreadable
from .shards import read_headers

# Smaller tensors are read, since each mapping holds one of a process's few file handles.
_LEAST_MAPPED_BYTES = 64 << 20


def tensor_by_itself(file: HeldFile, entry: Entry) -> torch.Tensor:
    """Its memory goes when it does."""
    if entry.nbytes >= _LEAST_MAPPED_BYTES and entry.offset % entry.dtype.itemsize == 0:
        skip = entry.offset % mmap.ALLOCATIONGRANULARITY
        view = mmap.mmap(file.handle.fileno(), skip + entry.nbytes, access=mmap.ACCESS_COPY, offset=entry.offset - skip)
        return torch.frombuffer(view, dtype=entry.dtype, offset=skip).view(entry.shape)
    tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    if entry.nbytes:
        file.read_into(tensor.view(-1).view(torch.uint8).numpy().data, entry.offset)
    return tensor


OpenFile = Callable[[Path], dict[str, torch.Tensor] | None]
_Mapping = Callable[[str], torch.Tensor]


class ModelFiles:
    """`open_file` is a host's own way to map a file. With `streams`, no file is mapped whole."""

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
        self._open_file = open_file
        self._mappings: dict[Path, _Mapping | None] = dict.fromkeys(self.files) if streams else {}

    def close(self) -> None:
        for file in self.held.values():
            file.close()

    def _map(self, file: HeldFile) -> _Mapping | None:
        """Libraries open a file by its name, so what they map counts only while that name leads to our file."""
        if not file.still_has_its_name():
            return None
        try:
            tensors = self._open_file(file.path) if self._open_file else None
            mapping = tensors.__getitem__ if tensors else safe_open(file.path, framework="pt", device="cpu").get_tensor
        except (SafetensorError, UnicodeError, FileNotFoundError):
            return None  # Its header has passed our own checks, so this version lacks a dtype or cannot take the name.
        return mapping if file.still_has_its_name() else None

    def tensor(self, entry: Entry) -> torch.Tensor:
        """A view of the mapped file, which must never be written to."""
        file = self.held[entry.file]
        file.check_unchanged()
        try:
            if entry.file not in self._mappings:
                self._mappings[entry.file] = self._map(file)
            mapping = self._mappings[entry.file]
            tensor = tensor_by_itself(file, entry) if mapping is None else mapping(entry.key)
        except OSError as error:
            raise unreadable(entry.file, error) from None
        except (SafetensorError, KeyError, UnicodeError):
            tensor = tensor_by_itself(file, entry)  # Likewise, for this tensor's dtype or name.
        except (RuntimeError, MemoryError) as error:  # torch's way to say that a file cannot be mapped.
            cause = f"It cannot be mapped into memory, which usually means that it is too large ({error})."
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
