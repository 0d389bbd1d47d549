"""One LoRA, LoKr, LoHa or DoRA on one layer, and the gains that DoRAs put on everything before them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .forms import Form


@dataclass(frozen=True, eq=False)
class Adapter:
    """Adds `strength * alpha * form` to the weight at (`row`, `column`), for slices of fused layers."""

    form: Form
    strengths: tuple[float, ...] = (1.0,)  # One for each sampling step. The last holds for all later steps.
    alpha: float = 1.0
    row: int = 0
    column: int = 0
    magnitude: torch.Tensor | None = None  # Makes it a DoRA. [rows, 1] or [1, columns].

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.form.shape[0])

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + self.form.shape[1])

    @property
    def scales_rows(self) -> bool:
        return self.magnitude is not None and self.magnitude.shape[0] == self.form.shape[0]

    def differs_only_in_strength(self, other: Adapter) -> bool:
        placed_alike = (self.alpha, self.row, self.column) == (other.alpha, other.row, other.column)
        return placed_alike and self.magnitude is other.magnitude and self.form.has_same_tensors(other.form)


@dataclass
class Gains:
    """Float32 factors on the rows and columns of a layer's weight, or of one term in it. None stands for ones."""

    rows: torch.Tensor | None = None
    columns: torch.Tensor | None = None

    def scale(self, dora: Adapter, factors: torch.Tensor, shape: tuple[int, int]) -> None:
        if dora.scales_rows:
            self.rows = torch.ones(shape[0]) if self.rows is None else self.rows
            self.rows[dora.rows] *= factors
        else:
            self.columns = torch.ones(shape[1]) if self.columns is None else self.columns
            self.columns[dora.columns] *= factors


def dora_gains(adapters: Sequence[Adapter], weight: torch.Tensor) -> tuple[Gains, list[Gains]]:
    """The gains on the weight and on each adapter, on the CPU. `weight` is float32, and is overwritten.

    At strength s, a DoRA turns W into (1 - s) W + s g (W + change), where g is its magnitude over a norm. As in
    ComfyUI, that is the norm of W's rows without the change, or of its columns with it.
    """
    shape = weight.shape[0], weight.shape[1]
    on_weight, on_adapters = Gains(), [Gains() for _ in adapters]
    last_dora = max(index for index, adapter in enumerate(adapters) if adapter.magnitude is not None)
    for index, adapter in enumerate(adapters[: last_dora + 1]):
        strength, part = adapter.strengths[0], weight[adapter.rows, adapter.columns]
        change = adapter.form.to(weight.device, torch.float32).delta().mul_(adapter.alpha)
        if adapter.magnitude is None:
            part.add_(change, alpha=strength)
            continue
        norm = part.norm(dim=1, keepdim=True) if adapter.scales_rows else (part + change).norm(dim=0, keepdim=True)
        gain = adapter.magnitude.to(weight.device, torch.float32) / (norm + torch.finfo(torch.float32).eps)
        kept = 1 - strength + strength * gain
        part.mul_(kept).addcmul_(change, gain, value=strength)
        on_adapters[index].scale(adapter, gain.flatten().cpu(), shape)
        kept = kept.flatten().cpu()
        for earlier in (on_weight, *on_adapters[:index]):
            earlier.scale(adapter, kept, shape)
    return on_weight, on_adapters
