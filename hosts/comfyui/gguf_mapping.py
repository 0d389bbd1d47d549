"""Maps a GGUF file as ComfyUI maps a safetensors one, so that its weights take no private memory."""

from __future__ import annotations

import ctypes
import mmap
import threading
from collections.abc import Iterable
from pathlib import Path

import comfy.memory_management
import torch

from ...loaders.files.gguf_header import read_gguf_header
from ...loaders.files.header import Entry


def _view(mapping: memoryview, entry: Entry) -> torch.Tensor:
    """With a storage of its own, since ComfyUI pins, streams and measures weights by their storages."""
    return torch.frombuffer(mapping[entry.offset : entry.offset + entry.nbytes], dtype=entry.dtype).view(entry.shape)


def _map_for_dynamic_vram(path: Path, size: int, entries: Iterable[Entry]) -> dict[str, torch.Tensor]:
    """Each storage says where it lies in the file, which lets ComfyUI read it from the disk straight to the GPU."""
    from comfy_aimdo.model_mmap import ModelMMAP

    mapped, lock, tensors = ModelMMAP(str(path)), threading.Lock(), {}
    mapping = memoryview((ctypes.c_uint8 * size).from_address(mapped.get()))
    for entry in entries:
        tensors[entry.key] = _view(mapping, entry)
        place = comfy.memory_management.TensorFileSlice(mapped.get_file_handle(), lock, entry.offset, entry.nbytes)
        vars(tensors[entry.key].untyped_storage()).update(
            _comfy_tensor_file_slice=place, _comfy_tensor_mmap_refs=(mapped, mapping)
        )
    return tensors


def map_gguf(path: Path) -> dict[str, torch.Tensor]:
    """Each tensor as its `Entry` describes it."""
    header = read_gguf_header(path)
    try:
        if comfy.memory_management.aimdo_enabled:
            return _map_for_dynamic_vram(path, header.file.stamp.size, header.entries.values())
        # Copy-on-write, as safetensors' is: CUDA cannot pin a read-only mapping.
        mapping = memoryview(mmap.mmap(header.file.handle.fileno(), 0, access=mmap.ACCESS_COPY))
        return {key: _view(mapping, entry) for key, entry in header.entries.items()}
    finally:
        header.file.close()
