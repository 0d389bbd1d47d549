"""All that the estimate knows of our layers and our routing."""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import torch

from quantloader.hosts.comfyui.operations import operations
from quantloader.hosts.lazy_weights import Delivery, Pending
from quantloader.hosts.shared_inputs import mark_shared_inputs
from quantloader.loaders.options import Options
from quantloader.ops import devices
from quantloader.ops.lora.branch_call import BranchCall
from quantloader.ops.lora.side_branch import LowRank, SideBranch
from quantloader.ops.packed import PackedWeight
from quantloader.ops.select import examiner, selector, settings, timing, trials
from quantloader.ops.select.plans import EXACT, Linear, Step
from quantloader.ops.select.samples import applied
from quantloader.ops.select.table import TABLE
from support.fake_cuda import fake_gpu
from support.fake_layers import gpu_of, empty, fake_branch, identified_as
from support.fake_tensors import CUDA, Call

from .blocks import Block, linear_layers
from .counting import count
from .files import File
from .rates import Machine

RANK = 64
ROUTE_IDS = [kernel.id for kernel in TABLE]
BACKENDS = ("triton", "kitchen", "torch")

_timings: dict[tuple, float] = {}  # Machines with one GPU share most of their candidates.


class _Verdicts(dict):
    """In place of the store on disk, so that each `selector.forget()` is a first use."""

    path = None
    put = dict.__setitem__

    def __init__(self, gpu: devices.DeviceInfo) -> None:
        super().__init__()

    def exclusive(self) -> nullcontext:
        return nullcontext()

    def marked(self, kernel: str) -> nullcontext:
        return nullcontext()


def _contest(
    machine: Machine,
    calls: list[Call],
    candidates: Mapping[str, Linear],
    exact: Linear,
    weight: PackedWeight,
    dtype: torch.dtype,
    token_counts: list[int],
    branch: BranchCall | None = None,
) -> dict[str, tuple[float, ...]]:
    """`timing.contest`, with the estimate for a clock."""
    outputs, inputs = weight.scheme.shape
    layer = machine.gpu, machine.kitchen_cuda, weight.input_scale is not None

    def seconds(name: object, linear: Linear, tokens: int) -> float:
        if (layer, name, tokens) not in _timings:
            x, bias = empty(tokens, inputs, dtype=dtype), empty(outputs, dtype=dtype)
            for _ in range(1 if branch is None else 2):  # The first call prepares a LoRA.
                first = len(calls)
                applied(linear, x, weight, bias, branch)
            _timings[layer, name, tokens] = machine.gpu.seconds(count(calls[first:]))
        return _timings[layer, name, tokens]

    def speedup(key: str, tokens: int) -> float:
        if branch is not None and tokens != token_counts[-1]:
            return 1.0  # Never read: shorter inputs take the plan without a LoRA.
        baseline = seconds((weight.scheme, dtype, machine.triton, branch is None), exact, tokens)
        return round(baseline / seconds(key, candidates[key], tokens), 3)

    return {key: tuple(speedup(key, tokens) for tokens in token_counts) for key in candidates}


def _no_fault(*_: object) -> str:
    return ""


def _raise(_examiner: object, _key: str, error: Exception) -> None:
    raise error  # Routing would go on with another kernel, and the estimate would be of that one.


@contextmanager
def running_on(machine: Machine) -> Iterator[list[Call]]:
    """A first use of the GPU. The checks need values, so they pass; the timing is the estimate's."""
    gpu = gpu_of(machine.gpu.capability, machine.triton, machine.windows, machine.kitchen_cuda)
    with (
        tempfile.TemporaryDirectory() as no_settings,
        mock.patch.dict(os.environ, QUANTLOADER_CACHE=no_settings),
        fake_gpu(machine.gpu.capability, machine.kitchen_cuda) as calls,
        identified_as(gpu),
        mock.patch.object(devices, "free_bytes", lambda _: math.inf),
        mock.patch.multiple(trials, dequantizer_fault=_no_fault, linear_fault=_no_fault, full_size_fault=_no_fault),
        mock.patch.object(timing, "contest", partial(_contest, machine, calls)),
        mock.patch.object(examiner, "Store", _Verdicts),
        mock.patch.object(examiner, "_timed_branch", lambda _, __, case: fake_branch(case.scheme.shape, case.dtype)),
        mock.patch.object(examiner.Examiner, "switch_off", _raise),
    ):
        selector.forget()
        yield calls


def _lora(shape: tuple[int, int], dtype: torch.dtype) -> SideBranch:
    factors = LowRank(empty(RANK, shape[1], dtype=dtype), empty(shape[0], RANK, dtype=dtype))
    branch = SideBranch([factors], shape, CUDA, dtype)
    branch.set_strengths([[1.0]])
    return branch


def our_block(block: Block, file: File, dtype: torch.dtype, with_lora: bool) -> torch.nn.Module:
    """With default options, and with the LoRA on every linear layer."""
    module = block.build(operations(Options(), CUDA), dtype)
    for name, layer in linear_layers(module).items():
        shape = layer.out_features, layer.in_features
        layer.load_state_dict({"weight": Pending(Delivery("", name, file.weight(shape), None)), "bias": layer.bias})
        if with_lora:
            layer.side_branch = _lora(shape, dtype)
    mark_shared_inputs(module)
    return module


def kernel_calls() -> Counter[str]:
    return selector.call_totals()


class Winner(NamedTuple):
    kernel: str
    backend: str
    lead: float  # Its speed over that of the kernel which would run if it were switched off.


def winners(weight: PackedWeight, dtype: torch.dtype, with_lora: bool) -> list[Winner]:
    """For each size class. Only the longest has a plan of its own for a LoRA."""

    @cache
    def steps_without(*switched_off: str) -> list[Step]:
        selector.forget()
        with mock.patch.object(settings, "switched_off", lambda: frozenset(switched_off)):
            return selector.prepare(weight, dtype, with_lora).steps

    found = []
    for size, step in enumerate(steps_without()):
        if step.kernel == EXACT:
            found.append(Winner(EXACT, "", 1.0))
        else:
            found.append(
                Winner(step.kernel, step.linear.backend, step.speedup / steps_without(step.kernel)[size].speedup)
            )
    return found
