"""A made-up layer with a bias, a calibrated input and a LoRA, and what it gives in float64 on the CPU."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...ops.decode import decode
from ...ops.lora.branch_call import BranchCall
from ...ops.scheme import Scheme
from ...ops.select import timing
from ...ops.select.plans import Linear
from ...ops.select.samples import sample_branch, sample_weight
from ...ops.select.verdicts import SIZE_CLASSES
from ..stock import calibrated_scale
from .checking import WrongResult, distinct_tokens, judge, repeated

_LORA_SHARE = 0.23  # Of the smallest row of the weight: more than even 4-bit rounding could hide.
_ROWS_AT_ONCE = 1024


class KnownLayer:
    def __init__(self, scheme: Scheme, device: torch.device, dtype: torch.dtype, generator: torch.Generator) -> None:
        outputs, inputs = scheme.shape
        weight = sample_weight(scheme, generator)
        self.device, self.tokens = device, distinct_tokens(inputs, dtype, generator)
        x, values = self.tokens.double(), decode(weight, torch.float32)
        self._product = torch.cat([x @ rows.double().t() for rows in values.split(_ROWS_AT_ONCE)], dim=1)
        row_sizes = values.norm(dim=1).double() / inputs**0.5
        self._typical = x.norm(dim=1, keepdim=True) * row_sizes

        bias = (self._typical.amin(0) * (torch.randint(2, (outputs,), generator=generator) * 2 - 1)).to(dtype)
        self.branch = sample_branch(scheme.shape, _LORA_SHARE * float(row_sizes.min()), device, dtype)
        down, gains, up = (each.cpu().double() for each in (self.branch.down, self.branch.gains, self.branch.up))
        self._lora_product, self._bias = (x @ down * gains) @ up, bias.double()
        input_scale = calibrated_scale(float(x.abs().max()), scheme, device)
        self.weight, self.bias = replace(weight.to(device), input_scale=input_scale), bias.to(device)
        self.lora_way = ""  # How the LoRA arrived in the last call that had one.

    def input(self, tokens: int) -> torch.Tensor:
        return repeated(self.tokens, tokens, self.device)

    def plain(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias)

    def with_lora(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        """As the router does it: only a long input's kernel is offered the LoRA."""
        branch: BranchCall = replace(self.branch, way="")
        is_long = timing.size_class(len(x)) == SIZE_CLASSES - 1
        y = linear(x, self.weight, self.bias, branch if is_long else None)
        if not branch.way:
            branch.add_to(y, x)
        self.lora_way = branch.way
        return y

    def _judge(self, y: torch.Tensor, x: torch.Tensor, truth: torch.Tensor, least_db: float, more: str = "") -> float:
        what = "one token" if len(x) == 1 else f"{len(x):,} tokens"
        if (y.shape, y.dtype) != ((len(x), truth.shape[1]), x.dtype):
            raise WrongResult(f"{what}{more}: the result has the wrong shape or type")
        return judge(y, truth, self._typical, least_db, what + more)

    def check_plain(self, linear: Linear, x: torch.Tensor, least_db: float) -> float:
        return self._judge(self.plain(linear, x), x, self._product + self._bias, least_db)

    def check_with_lora(self, linear: Linear, x: torch.Tensor, least_db: float) -> float:
        truth = self._product + self._bias + self._lora_product
        return self._judge(self.with_lora(linear, x), x, truth, least_db, " with a LoRA")

    def check_bare(self, linear: Linear, x: torch.Tensor, least_db: float) -> float:
        y = linear(x, replace(self.weight, input_scale=None), None)
        return self._judge(y, x, self._product, least_db, " with no bias or input_scale")
