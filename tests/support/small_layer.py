"""One small layer to call, for tests of which kernel it takes."""

from unittest import mock

import torch

from quantloader.ops.dispatch import packed_linear
from quantloader.ops.kernels.backend import load_backend
from quantloader.ops.select import selector

from .emulator import RTX_40, emulate
from .forced_kernels import fp8
from .random_weights import random_weight
from .reference import relative_error

CPU = torch.device("cpu")
SMALL = fp8(shape=(32, 64))


def run(scheme=SMALL, tokens=8, dtype=torch.bfloat16):
    """One call, whose result must be right whatever kernel it took, and the report after it."""
    weight, value = random_weight(scheme)
    x = torch.randn((tokens, scheme.shape[1]), generator=torch.Generator().manual_seed(0)).to(dtype)
    assert relative_error(packed_linear(x, weight, None), x.double() @ value.t()) < 0.12
    return selector.describe(scheme, CPU)


def plain_gpu(**options):
    """A GPU on which a small per-tensor layer takes `fp8-scaled`: an RTX 40 in the portable build."""
    return emulate(RTX_40, **{"triton": False, "windows": True} | options)


def replaced(backend_name, **functions):
    backend = load_backend(backend_name)
    return mock.patch.dict(vars(backend), functions)


def gemm(replacement):
    return mock.patch.object(torch, "_scaled_mm", replacement)
