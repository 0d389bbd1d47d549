"""Any weight as per-channel FP8, for the length of one call, so that a card without its own GEMM can use an FP8 one."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from ..formats import FP8, PER_CHANNEL
from ..packed import PackedWeight
from ..scheme import Scheme
from .backend import Backend


@cache
def expanded_scheme(scheme: Scheme) -> Scheme:
    return replace(scheme, layout=FP8.name, codes=FP8.codes, block=PER_CHANNEL)


def after_expansion(kernel: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def linear(
        x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, backend: Backend, *more: object
    ) -> torch.Tensor:
        scheme, input_scale = weight.scheme, None
        if weight.input_scale is not None and scheme.activations == "static":
            # NVFP4's was calibrated for codes that reach 6 x 448.
            input_scale = weight.input_scale * (scheme.traits.largest_value / FP8.largest_value)
        codes, scale = backend.expand(weight)
        return kernel(x, PackedWeight(expanded_scheme(scheme), codes, scale, None, input_scale), bias, backend, *more)

    return linear
