"""One block on one machine, traced on both sides."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from support.fake_cuda import fake_gpu
from support.fake_tensors import Call

from . import ours
from .blocks import BLOCKS
from .counting import Launch, count
from .files import FILES, READ_BY_STOCK
from .rates import Gpu, Machine
from .stock import stock_block

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Case(NamedTuple):
    block: str
    dtype: str
    lora: bool
    sums_in_half: bool = False  # `--fast fp16_accumulation`, on both sides.
    balanced: bool = False  # Every layer on `int8` has uneven columns.


@dataclass
class Comparison:
    machine: Machine
    file: str
    case: Case
    ours: list[Launch]
    stock: list[Launch]
    kernels: Counter[str]

    @property
    def gpu(self) -> Gpu:
        return self.machine.gpu.summing_in_half() if self.case.sums_in_half else self.machine.gpu

    @property
    def stock_seconds(self) -> float:
        return self.gpu.seconds(self.stock)

    @property
    def share(self) -> float:
        return self.gpu.seconds(self.ours) / self.stock_seconds


@cache
def _stock_launches(gpu: Gpu, kitchen_cuda: bool, block: str, file: str, dtype: str) -> list[Launch]:
    """For a file that stock cannot read, those of the 16-bit model."""
    with fake_gpu(gpu.capability, kitchen_cuda) as calls:
        module = stock_block(BLOCKS[block], READ_BY_STOCK.get(file), DTYPES[dtype])
        return _second_call(module, BLOCKS[block].inputs(DTYPES[dtype]), calls)


def _second_call(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], calls: list[Call]) -> list[Launch]:
    """The first call makes choices and fills caches, which the other steps of a run do not pay for."""
    for _ in range(2):
        calls.clear()
        module(*inputs)
    return count(calls)


def compare(machine: Machine, file: str, cases: list[Case]) -> list[Comparison]:
    stock = [_stock_launches(machine.gpu, machine.kitchen_cuda, case.block, file, case.dtype) for case in cases]
    comparisons = []
    with ours.running_on(machine) as calls:
        for case, stock_launches in zip(cases, stock, strict=True):
            block, dtype = BLOCKS[case.block], DTYPES[case.dtype]
            module = ours.our_block(block, FILES[file], dtype, case.lora)
            before = ours.kernel_calls()
            with ours.assuming(case.sums_in_half, case.balanced):
                launches = _second_call(module, block.inputs(dtype), calls)
            kernels = Counter({kernel: total // 2 for kernel, total in (ours.kernel_calls() - before).items()})
            comparisons.append(Comparison(machine, file, case, launches, stock_launches, kernels))
    return comparisons
