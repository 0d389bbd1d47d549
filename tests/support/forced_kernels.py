"""Runs one kernel of the table on an emulated or a real GPU, whatever the rows above it and the input's length."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import SkipTest, mock

import torch

from quantloader.ops import devices
from quantloader.ops.formats import PER_CHANNEL, PER_TENSOR
from quantloader.ops.scheme import Scheme
from quantloader.ops.select import selector, table
from quantloader.ops.select.case import Case, Length

from .emulator import B200, H100, RTX_30, RTX_40, RTX_50, emulate

SHAPE = (144, 192)


def fp8(block=PER_TENSOR, shape=SHAPE, codes="e4m3", **policy):
    return Scheme("fp8", codes, shape, block, **policy)


def mxfp8(shape=SHAPE, **policy):
    return Scheme("mxfp8", "e4m3", shape, **policy)


def nvfp4(block=PER_TENSOR, shape=SHAPE, **policy):
    return Scheme("nvfp4", "e2m1", shape, block, **policy)


# For each kernel, a GPU that has it and the layers that it serves, the usual one first.
SERVED = {
    "nvfp4": (RTX_50, [nvfp4(), nvfp4(PER_CHANNEL)]),
    "mxfp8": (B200, [mxfp8()]),
    "fp8-mx": (RTX_50, [fp8(), fp8(PER_CHANNEL, codes="e5m2")]),
    "fp8-tiles": (H100, [fp8((128, 128), (256, 384)), fp8((128, 128), (128, 128), "e5m2")]),
    "fp8-rowwise": (H100, [fp8(PER_CHANNEL), fp8((48, 0)), fp8()]),
    "fp8-scaled": (RTX_40, [fp8(), fp8(codes="e5m2"), fp8(PER_CHANNEL)]),
    "fp8-triton": (RTX_40, [fp8((1, 64)), fp8((128, 128), codes="e5m2"), fp8((20, 96))]),
    "expanded-rowwise": (H100, [nvfp4(matmul="fast"), mxfp8()]),
    "expanded": (
        RTX_40,
        [nvfp4(matmul="fast"), nvfp4(PER_CHANNEL, matmul="fast"), mxfp8(), fp8((3, 20), codes="e5m2", matmul="fast")],
    ),
    "int8": (RTX_30, [fp8(), nvfp4(), fp8((1, 64))]),
}
# Each kernel with each set of libraries that can serve it. "torch" is a cu128 build without Triton.
PAIRS = [
    (kernel.id, libraries)
    for kernel in table.KERNELS.values()
    for libraries in ("triton", "kitchen", "torch")
    if (libraries == "triton" or "eager" in kernel.backends) and (kernel.id, libraries) != ("int8", "torch")
]


@contextmanager
def only(kernel_id):
    """Leaves one row in the table, for inputs of any length. Its check still runs."""
    kernel = table.KERNELS[kernel_id]
    row = replace(kernel, fits=lambda case, gpu: kernel.fits(case._replace(length=Length.LONG), gpu))
    with mock.patch.object(table, "TABLE", (row,)):
        selector.forget()
        try:
            yield
        finally:
            selector.forget()


def can_run(kernel, case, gpu):
    return kernel.fits(case, gpu) and not any(need(case, gpu) for need in kernel.needs)


@contextmanager
def on_emulated_gpu(kernel_id, libraries, **options):
    installed = {"triton": libraries == "triton", "kitchen_cuda": libraries != "torch"}
    with emulate(SERVED[kernel_id][0], **installed, **options), only(kernel_id):
        yield torch.device("cpu")


@contextmanager
def on_real_gpu(kernel_id, libraries, index=0):
    """Skips the test if this GPU or its libraries rule the kernel out."""
    device = torch.device("cuda", index)
    gpu, case = devices.identify(device), Case(SERVED[kernel_id][1][0], device, torch.bfloat16)
    if libraries != "triton":
        gpu = replace(gpu, triton="", kitchen_cuda=gpu.kitchen_cuda and libraries == "kitchen")
    is_installed = {"triton": gpu.triton, "kitchen": gpu.kitchen_cuda}.get(libraries, True)
    if not is_installed or not can_run(table.KERNELS[kernel_id], case, gpu):
        raise SkipTest(f"{gpu.name} has no {kernel_id} kernel with these libraries")
    with mock.patch.object(devices, "identify", lambda _: gpu), only(kernel_id):
        yield device
