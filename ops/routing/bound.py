"""Routes joined to their backends, as the functions that a call runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

from .. import devices, sharing
from ..adapters.appending import LoraKernel
from ..adapters.branch_call import BranchCall
from ..adapters.folding import folded_weight
from ..decode import decode
from ..kernels.backend import Dequantize, Kernel, load_backend
from ..kernels.operands import dense
from ..packed import PackedWeight
from ..sharing import Held
from .table import Route


def dequantizer(backend: str) -> Dequantize:
    """Without a name, the plain decoder. Nothing is imported before the first call."""
    if not backend:
        return decode

    def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
        with devices.activate(weight.qdata.device):
            return load_backend(backend).dequantize(weight, dtype)

    return dequantize


@dataclass(frozen=True)
class Plain:
    """A function that knows nothing of branches."""

    linear: Callable[[torch.Tensor, PackedWeight, torch.Tensor | None], torch.Tensor]

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        branch: BranchCall | None = None,
        held: Held | None = None,
    ) -> torch.Tensor:
        return self.linear(x, weight, bias)


@dataclass(frozen=True)
class Exact:
    """Dequantizes, then multiplies in the input's dtype."""

    dequantize: Dequantize

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        branch: BranchCall | None = None,
        held: Held | None = None,
    ) -> torch.Tensor:
        if branch is not None and x.dtype == torch.float16:  # No other 16-bit weight keeps a small LoRA.
            with devices.activate(x.device):
                folded = folded_weight(weight, self.dequantize, branch, rescaled=False)
            if folded is not None:
                return F.linear(x, folded.values, bias)
        return F.linear(x, self.dequantize(weight, x.dtype), bias)


@dataclass
class Bound:
    """A route with its backend. It imports nothing before its first call, so a report never loads Triton."""

    route: Route
    backend: str

    @cached_property
    def _kernels(self) -> tuple[Kernel, LoraKernel]:
        return self.route.load()

    def __call__(
        self,
        x: torch.Tensor,
        weight: PackedWeight,
        bias: torch.Tensor | None,
        branch: BranchCall | None = None,
        held: Held | None = None,
    ) -> torch.Tensor:
        (kernel, lora_kernel), backend = self._kernels, load_backend(self.backend)
        if held is not None:
            backend = sharing.through(held, backend)
        with devices.activate(x.device):
            if branch is None:
                return kernel(dense(x), weight, bias, backend)
            return lora_kernel(dense(x), weight, bias, backend, branch)
