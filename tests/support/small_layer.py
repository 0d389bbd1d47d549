"""One small layer to call, for tests of which route it takes."""

from unittest import mock

import torch

from quantloader.ops.kernels.backend import load_backend
from quantloader.ops.select import selector

from .emulator import RTX_40, emulate
from .forced_routes import fp8
from .random_weights import random_weight
from .reference import relative_error

CPU = torch.device("cpu")
SMALL = fp8(shape=(32, 64))


def run(scheme=SMALL, tokens=8, dtype=torch.bfloat16):
    """One call, whose result must be right whatever route it took, and the report after it."""
    weight, value = random_weight(scheme)
    x = torch.randn((tokens, scheme.shape[1]), generator=torch.Generator().manual_seed(0)).to(dtype)
    assert relative_error(selector.linear(x, weight, None), x.double() @ value.t()) < 0.12
    return selector.describe(scheme, CPU)


def plain_card(**options):
    """A card on which a small per-tensor layer takes `fp8-scaled`: the portable build, with a slow INT8."""
    options = {"windows": True, "speedups": {}} | options
    if options["speedups"] != "timed":
        options["speedups"].setdefault("int8", (0.5, 0.5, 0.5))
    return emulate(RTX_40, triton=False, **options)


def replaced(backend_name, **functions):
    backend = load_backend(backend_name)
    return mock.patch.dict(vars(backend), functions)


def gemm(replacement):
    return mock.patch.object(torch, "_scaled_mm", replacement)
