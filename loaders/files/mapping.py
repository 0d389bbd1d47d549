"""Reads one tensor of a file that may be larger than the machine's memory.

safetensors maps a whole file copy-on-write. Linux refuses that beyond RAM plus swap, and Windows charges it all to the
page file. A 16-bit model that needs quantizing is often that large, so here each tensor is mapped by itself.
"""

from __future__ import annotations

import mmap

import torch

from .header import Entry
from .held import HeldFile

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
