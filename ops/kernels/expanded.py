"""Any weight as per-channel FP8, for the length of one call, so that a card without its own GEMM can use an FP8 one."""

from dataclasses import replace
from functools import cache

import torch

from ..formats import PER_CHANNEL
from ..packed import PackedWeight
from ..scheme import Scheme
from .operands import E2M1_MAX, Backend, Kernel


@cache
def expanded_scheme(scheme: Scheme) -> Scheme:
    return replace(scheme, layout="fp8", codes="e4m3", block=PER_CHANNEL)


def after_expansion(kernel: Kernel) -> Kernel:
    def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend) -> torch.Tensor:
        scheme, input_scale = weight.scheme, weight.input_scale
        if input_scale is not None and scheme.activations == "static" and scheme.layout == "nvfp4":
            input_scale = input_scale * E2M1_MAX  # It was calibrated for codes that reach 6 x 448.
        codes, scale = backend.expand(weight)
        return kernel(x, PackedWeight(expanded_scheme(scheme), codes, scale, None, input_scale), bias, backend)

    return linear
