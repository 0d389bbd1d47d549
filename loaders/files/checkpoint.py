"""A model's files as one table of tensors. Nothing is mapped until a tensor is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from .header import ASK_AUTHOR, DOWNLOAD_AGAIN, E8M0, F4, Entry, unreadable
from .shards import MODEL_SUFFIXES, read_headers

OpenFile = Callable[[Path], dict[str, torch.Tensor]]

_CHANGED = "The file changed while it was being read."
_WAIT = "Wait for its download to finish, then load it again."


class Checkpoint:
    def __init__(self, path: Path, open_file: OpenFile | None = None) -> None:
        headers = read_headers(path)
        self.path = path
        self.files = list(headers)
        self.file_bytes = sum(header.file_bytes for header in headers.values())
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
        self._mapped: dict[Path, Callable[[str], torch.Tensor]] = {}

    def _map(self, file: Path) -> Callable[[str], torch.Tensor]:
        # A host would take a file with any other suffix for a pickle.
        if self._open_file is not None and file.suffix.lower() in MODEL_SUFFIXES:
            # A host's reader knows fewer dtypes than safetensors does, and has no error type of its own to say so.
            with suppress(Exception):
                return self._open_file(file).__getitem__
        return safe_open(file, framework="pt", device="cpu").get_tensor

    def tensor(self, entry: Entry) -> torch.Tensor:
        """A view of the mapped file, which must never be written to."""
        try:
            if entry.file not in self._mapped:
                self._mapped[entry.file] = self._map(entry.file)
            tensor = self._mapped[entry.file](entry.key)
        except OSError as error:
            raise unreadable(entry.file, error) from None
        except (SafetensorError, KeyError, UnicodeError) as error:
            raise CheckpointError(entry.file, f"It cannot be read ({error}).", DOWNLOAD_AGAIN, entry.key) from None
        except (RuntimeError, MemoryError) as error:  # torch's way to say that a file cannot be mapped.
            cause = f"It cannot be mapped into memory, which usually means that it is too large ({error})."
            remedy = "Close other programs, enlarge the page file or swap, or use a smaller version of the model."
            raise CheckpointError(entry.file, cause, remedy) from None
        if entry.type_name in (E8M0, F4):
            tensor = tensor.view(torch.uint8)
        if tensor.dtype != entry.dtype or tensor.shape != entry.shape:
            raise CheckpointError(entry.file, _CHANGED, _WAIT, entry.key)
        return tensor

    def read_bytes(self, entries: Iterable[Entry], limit: int, skip: int = 0) -> list[bytes]:
        """Up to `limit` bytes of each tensor, without mapping the file, which Windows charges in full."""
        contents = []
        with ExitStack() as stack:
            files = {}
            for entry in entries:
                wanted = max(0, min(limit, entry.nbytes - skip))
                try:
                    if entry.file not in files:
                        files[entry.file] = stack.enter_context(open(entry.file, "rb"))
                    files[entry.file].seek(entry.offset + skip)
                    contents.append(files[entry.file].read(wanted))
                except OSError as error:
                    raise unreadable(entry.file, error) from None
                if len(contents[-1]) != wanted:
                    raise CheckpointError(entry.file, _CHANGED, _WAIT, entry.key)
        return contents

    def sample(self, entry: Entry, limit: int, skip: int = 0) -> torch.Tensor:
        """`read_bytes` of one tensor that is not empty, as flat uint8."""
        return torch.frombuffer(bytearray(self.read_bytes([entry], limit, skip)[0]), dtype=torch.uint8)
