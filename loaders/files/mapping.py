"""Opens a file that may be larger than the machine's memory, for `read_checkpoint`'s `open_file`.

safetensors maps a whole file copy-on-write. Linux refuses that beyond RAM plus swap, and Windows charges it all to the
page file. A 16-bit model that needs quantizing is often that large, so here each tensor is mapped by itself.
"""

from __future__ import annotations

import mmap
from pathlib import Path

import torch

from .header import read_header

# Smaller tensors are read, since each mapping holds one of a process's few file handles.
_LEAST_MAPPED_BYTES = 64 << 20


class TensorByTensor(dict[str, torch.Tensor]):
    """Holds nothing: each look-up gives a tensor whose memory goes when it does."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._entries = read_header(path).entries

    def __missing__(self, key: str) -> torch.Tensor:
        entry = self._entries[key]
        with open(entry.file, "rb") as file:
            if file.seek(0, 2) < entry.offset + entry.nbytes:
                raise KeyError("the file has become shorter")
            if entry.nbytes >= _LEAST_MAPPED_BYTES and entry.offset % entry.dtype.itemsize == 0:
                skip = entry.offset % mmap.ALLOCATIONGRANULARITY
                view = mmap.mmap(
                    file.fileno(), skip + entry.nbytes, access=mmap.ACCESS_COPY, offset=entry.offset - skip
                )
                return torch.frombuffer(view, dtype=entry.dtype, offset=skip).view(entry.shape)
            tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            if entry.nbytes:
                file.seek(entry.offset)
                file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
            return tensor
