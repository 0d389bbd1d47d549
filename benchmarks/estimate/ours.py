"""All that the estimate knows of our layers and our selector."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from quantloader.hosts.comfyui.fused import guard_fused_paths
from quantloader.hosts.comfyui.lazy_weights import LazyWeight
from quantloader.hosts.comfyui.operations import operations
from quantloader.loaders.options import Options
from quantloader.ops import devices
from quantloader.ops.kernels import int8
from quantloader.ops.lora.adapter import Adapter
from quantloader.ops.lora.forms import LowRank
from quantloader.ops.lora.stack import Stack
from quantloader.ops.select import check, selector
from support.fake_cuda import fake_gpu
from support.fake_layers import empty, gpu_of, identified_as
from support.fake_tensors import CUDA, Call

from .blocks import Block, bias_of, linear_layers
from .files import File
from .rates import Machine

RANK = 64


def _no_fault(*_: object) -> str:
    return ""


def _raise(_plan: object, _case: object, error: Exception) -> None:
    raise error  # The selector would go on with another kernel, and the estimate would be of that one.


@contextmanager
def running_on(machine: Machine) -> Iterator[list[Call]]:
    """A first use of the GPU. The checks need values, so they pass."""
    gpu = gpu_of(machine.gpu.capability, machine.triton, machine.windows, machine.kitchen_cuda)
    with (
        tempfile.TemporaryDirectory() as no_settings,
        mock.patch.dict(os.environ, QUANTLOADER_CACHE=no_settings),
        fake_gpu(machine.gpu.capability, machine.kitchen_cuda) as calls,
        identified_as(gpu),
        mock.patch.multiple(check, check_dequantizer=_no_fault, check_kernel=_no_fault, check_add_to_int8=_no_fault),
        mock.patch.object(selector, "_retire", _raise),
    ):
        selector.forget()
        yield calls


@contextmanager
def assuming(sums_in_half: bool = False, balanced: bool = False) -> Iterator[None]:
    with (
        mock.patch.object(devices, "sums_in_half", lambda _: sums_in_half),
        mock.patch.object(int8, "find_balance", lambda norms: norms if balanced else None),
    ):
        yield


def add_loras(layer: torch.nn.Module, dtype: torch.dtype, count: int = 1) -> None:
    shape = layer.out_features, layer.in_features
    factors = [LowRank(empty(shape[0], RANK, dtype=dtype), empty(RANK, shape[1], dtype=dtype)) for _ in range(count)]
    layer.stack = Stack(list(map(Adapter, factors)), shape, CUDA, dtype)
    layer.guard_weight()


def our_block(block: Block, file: File, dtype: torch.dtype, loras: int) -> torch.nn.Module:
    """With default options, and with each LoRA on every linear layer."""
    module = block.build(operations(Options(), CUDA), dtype)
    for name, layer in linear_layers(module).items():
        shape = layer.out_features, layer.in_features
        layer.load_state_dict({"weight": LazyWeight("", name, file.weight(shape))} | bias_of(layer))
        if loras:
            add_loras(layer, dtype, loras)
    guard_fused_paths(module)
    return module.requires_grad_(False)


def kernel_calls() -> Counter[str]:
    return selector.call_totals()
