"""Our own code's view of a fake GPU: its `DeviceInfo`, and weights and LoRAs on it."""

from unittest import mock

import torch

from quantloader.ops import devices
from quantloader.ops.lora.side_branch import SideBranch
from quantloader.ops.packed import PackedWeight

from .fake_tensors import CUDA


def gpu_of(capability, triton=True, windows=False, kitchen_cuda=True):
    name = "sm_{}{}".format(*capability)
    software = {"runtime": "13.0" if kitchen_cuda else "12.8", "torch": "2.14.0", "triton": "3.8.0" if triton else ""}
    return devices.DeviceInfo("nvidia", name, capability, name, kitchen_cuda=kitchen_cuda, windows=windows, **software)


def identified_as(gpu):
    identify = devices.identify
    return mock.patch.object(devices, "identify", lambda device: gpu if device.type == "cuda" else identify(device))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=CUDA)


def fake_weight(scheme, has_input_scale=False):
    record = scheme.format
    codes = empty(*record.code_shape(scheme.shape), dtype=torch.uint8)
    block_scale = codes.new_empty(record.block_scale_shape(scheme.shape)) if record.is_grouped else None
    scale = empty(*scheme.grid, dtype=torch.float32)
    return PackedWeight(scheme, codes, scale, block_scale, scale.new_empty(()) if has_input_scale else None)


def fake_branch(shape, dtype, rank=64):
    outputs, inputs = shape
    down, up = empty(inputs, rank, dtype=dtype), empty(rank, outputs, dtype=dtype)
    return SideBranch(down, up, empty(1, rank, dtype=torch.float32))
