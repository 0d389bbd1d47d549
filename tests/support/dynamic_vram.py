"""Runs ComfyUI's own dynamic VRAM code on the CPU.

The driver beneath it needs a GPU, so it is stood in for, and ComfyUI's device choice and file reader are redirected.
"""

import ctypes
from itertools import count

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import comfy_aimdo.host_buffer
import comfy_aimdo.model_vbar
import comfy_aimdo.torch
import safetensors
import torch

GPU = torch.device("cpu", 0)  # Unequal to the device of any tensor, so every move to it is a copy.


class AddressSpace:
    """A model's virtual VRAM. Pages that are evicted lose their contents."""

    budget = float("inf")
    transfers = 0
    _signatures = count(1)

    def __init__(self, size, device):
        self.offset, self.pages, self.pinned = 0, {}, set()

    def prioritize(self):
        pass

    def alloc(self, size):
        self.offset += size
        return self, self.offset - size, size

    def fault(self, offset, size):
        if offset not in self.pages:
            if self.loaded_size() + size > self.budget:
                return None
            self.pages[offset] = torch.empty(size, dtype=torch.uint8), (ctypes.c_uint32 * 1)(next(self._signatures))
        self.pinned.add(offset)
        return self.pages[offset][1]

    def unpin(self, offset, size):
        self.pinned.discard(offset)

    def loaded_size(self):
        return sum(page.nbytes for page, _ in self.pages.values())

    def free_memory(self, size):
        before = self.loaded_size()
        for offset in self.pages.keys() - self.pinned:
            if before - self.loaded_size() < size:
                self.pages.pop(offset)[0].numpy().fill(0xFF)
        return before - self.loaded_size()


class _NoHostBuffer:
    size = 0

    def __init__(self, *_):
        pass


def _page(allocation, device):
    AddressSpace.transfers += 1
    return allocation[0].pages[allocation[1]][0]


def _read(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensors(), file.metadata() or {}


def install(monkeypatch):
    """Models loaded from now on get a `ModelPatcherDynamic`."""
    management, cast = comfy.model_management, comfy.ops.cast_bias_weight

    def cast_to_gpu(layer, input=None, dtype=None, device=None, *args, **kwargs):
        return cast(layer, input, dtype, GPU if hasattr(layer, "_v") else device, *args, **kwargs)

    monkeypatch.setattr(comfy_aimdo.model_vbar, "ModelVBAR", AddressSpace)
    monkeypatch.setattr(comfy_aimdo.host_buffer, "HostBuffer", _NoHostBuffer)
    monkeypatch.setattr(comfy_aimdo.torch, "aimdo_to_tensor", _page)
    monkeypatch.setattr(comfy.utils, "load_safetensors", _read)
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcherDynamic)
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast_to_gpu)
    monkeypatch.setattr(management.args, "disable_pinned_memory", True)
    monkeypatch.setattr(management, "get_torch_device", lambda: GPU)
    monkeypatch.setattr(management, "text_encoder_device", lambda: GPU)
    monkeypatch.setattr(management, "is_device_cpu", lambda device: device == torch.device("cpu"))
