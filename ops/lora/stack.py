"""All of a layer's adapters, arranged around its kernel so that the packed weight stays as it is.

y = row_gain * linear(x * column_gain) + side_branch(x) + other_terms(x)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from .adapter import Adapter, Gains, dora_gains
from .forms import LowRank
from .side_branch import SideBranch, at_step, stack_factors, stack_gains

# (x, bias, gain on x, branch): the layer's own product.
Multiply = Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor | None, SideBranch | None], torch.Tensor]

_CHUNK_VALUES = 1 << 25  # A term's result is as large as the layer's, so long inputs go in pieces.
_DIVIDED_GAINS = (0.25, 4.0)  # Beyond them, dividing by the row gain could leave fp16's range.


def can_stack(adapters: Sequence[Adapter], shape: tuple[int, int]) -> bool:
    """A DoRA must scale whole rows or whole columns of the layer, by gains that are the same at every step."""
    doras = [adapter for adapter in adapters if adapter.magnitude is not None]
    if doras and any(len(set(adapter.strengths)) > 1 for adapter in adapters):
        return False
    return all(dora.form.shape[1] == shape[1] if dora.scales_rows else dora.form.shape[0] == shape[0] for dora in doras)


def stack_bytes(adapters: Sequence[Adapter], shape: tuple[int, int], dtype: torch.dtype) -> int:
    """What a `Stack` of these keeps on the device, but for padding and a few vectors."""
    values = 0
    for adapter in adapters:
        form = adapter.form
        values += form.stacked_rank * sum(shape) or sum(tensor.numel() for tensor in form.tensors)
    return values * dtype.itemsize


def _moved(gain: torch.Tensor | None, device: torch.device, part: slice = slice(None)) -> torch.Tensor | None:
    return None if gain is None else gain[part].to(device)


class _Term:
    """An adapter that is not in the side branch."""

    def __init__(self, adapter: Adapter, gains: Gains, device: torch.device, dtype: torch.dtype) -> None:
        self.form = adapter.form.to(device, dtype)
        self.rows, self.columns = adapter.rows, adapter.columns
        self.row_gain = _moved(gains.rows, device, self.rows)
        self.column_gain = _moved(gains.columns, device, self.columns)

    def set_strengths(self, strengths: Sequence[float]) -> None:
        self.is_active = any(strengths)
        self.strengths = torch.tensor(strengths, dtype=torch.float32, device=self.form.tensors[0].device)

    def add_to(self, outputs: torch.Tensor, inputs: torch.Tensor, step: torch.Tensor | None) -> None:
        strength = at_step(self.strengths.to(inputs.device), step)
        gain = strength if self.row_gain is None else strength * self.row_gain.to(strength.device)
        form = self.form.to(inputs.device, inputs.dtype)
        for tokens in _pieces(inputs, outputs):
            x = inputs[tokens, self.columns]
            if self.column_gain is not None:
                x = x * self.column_gain.to(x.device, x.dtype)
            outputs[tokens, self.rows].addcmul_(form.multiply(x), gain)


def _pieces(inputs: torch.Tensor, outputs: torch.Tensor) -> list[slice]:
    if torch.compiler.is_compiling():  # A loop over the length would compile again for each one.
        return [slice(None)]
    length = max(1, _CHUNK_VALUES // max(inputs.shape[1], outputs.shape[1]))
    return [slice(start, start + length) for start in range(0, len(inputs), length)]


def _as_low_rank(adapter: Adapter, gains: Gains) -> Adapter:
    """The adapter as a plain LoRA, with the DoRAs' gains in its factors."""
    factors, scale = adapter.form.as_low_rank()
    up, down = factors.up, factors.down
    if gains.rows is not None:
        up = up.cpu().float() * gains.rows[adapter.rows].unsqueeze(1)
    if gains.columns is not None:
        down = down.cpu().float() * gains.columns[adapter.columns]
    return replace(adapter, form=LowRank(up, down), alpha=adapter.alpha * scale, magnitude=None)


class Stack:
    """`adapters` pass `can_stack`. `values` gives a float32 copy of the weight, which only a DoRA needs."""

    def __init__(
        self,
        adapters: Sequence[Adapter],
        shape: tuple[int, int],
        device: torch.device,
        dtype: torch.dtype,
        values: Callable[[], torch.Tensor] | None = None,
    ) -> None:
        self.adapters, self.device_and_dtype = tuple(adapters), (device, dtype)
        self.nbytes = stack_bytes(adapters, shape, dtype)
        self.has_gains = any(adapter.magnitude is not None for adapter in adapters)
        on_weight, on_adapters = Gains(), [Gains() for _ in adapters]
        if self.has_gains:
            if values is None:
                raise ValueError("A DoRA needs the weight's values.")
            on_weight, on_adapters = dora_gains(adapters, values())
        self.row_gain, self.column_gain = _moved(on_weight.rows, device), _moved(on_weight.columns, device)
        # The kernel can add the bias and the branch itself, if they are divided by the gain that follows it.
        rows = on_weight.rows
        self.gain_comes_last = rows is None or torch.equal(rows, rows.clamp(*_DIVIDED_GAINS))

        self.terms: list[_Term] = []
        self._stacked: list[Adapter] = []  # Those of the side branch, each as a `LowRank`.
        for adapter, gains in zip(adapters, on_adapters, strict=True):
            if not adapter.form.stacked_rank:
                self.terms.append(_Term(adapter, gains, device, dtype))
                continue
            if rows is not None and self.gain_comes_last:
                gains = replace(gains, rows=(1 if gains.rows is None else gains.rows) / rows)
            self._stacked.append(_as_low_rank(adapter, gains))
        self._factors = stack_factors(self._stacked, shape, device, dtype) if self._stacked else None
        self.branch: SideBranch | None = None
        self.is_branch_alone = not self.terms and not self.has_gains
        self._set_strengths()

    def update_strengths(self, adapters: Sequence[Adapter], device: torch.device, dtype: torch.dtype) -> bool:
        """Takes on the strengths of `adapters`, which moves no factor. False if they need a stack of their own."""
        if (device, dtype) != self.device_and_dtype or len(adapters) != len(self.adapters):
            return False
        pairs = list(zip(self.adapters, adapters, strict=True))
        if not all(mine.differs_only_in_strength(theirs) for mine, theirs in pairs):
            return False
        if any(mine.strengths != theirs.strengths for mine, theirs in pairs):
            if self.has_gains:
                return False
            self.adapters = tuple(adapters)
            self._set_strengths()
        return True

    def _set_strengths(self) -> None:
        stacked = [adapter for adapter in self.adapters if adapter.form.stacked_rank]
        others = [adapter for adapter in self.adapters if not adapter.form.stacked_rank]
        if self._factors is not None:
            current = [replace(old, strengths=new.strengths) for old, new in zip(self._stacked, stacked, strict=True)]
            self.branch = SideBranch(*self._factors, stack_gains(current, self._factors[0].device))
        for term, adapter in zip(self.terms, others, strict=True):
            term.set_strengths([strength * adapter.alpha for strength in adapter.strengths])

    def run(
        self, multiply: Multiply, x: torch.Tensor, bias: torch.Tensor | None, step: torch.Tensor | None
    ) -> torch.Tensor:
        """The layer's result, by the formula at the top of this file."""
        row_gain = _moved(self.row_gain, x.device)
        if row_gain is None:
            y = multiply(x, bias, self.column_gain, self.branch)
        elif self.gain_comes_last:
            bias = None if bias is None else (bias / row_gain).to(bias.dtype)
            y = multiply(x, bias, self.column_gain, self.branch).mul_(row_gain)
        else:
            y = multiply(x, None, self.column_gain, None).mul_(row_gain)
            y = y if bias is None else y.add_(bias)
            y = y if self.branch is None else self.branch.at(step).add_to(y, x)
        inputs, outputs = x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])
        for term in self.terms:
            if term.is_active:
                term.add_to(outputs, inputs, step)
        return outputs.view(y.shape)
