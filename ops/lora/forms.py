"""The forms in which an adapter stores its change to a weight, and how each multiplies an input without building it."""

from __future__ import annotations

import math
from functools import reduce
from itertools import pairwise
from typing import TYPE_CHECKING

import comfy_kitchen
import torch
import torch.nn.functional as F

if TYPE_CHECKING:
    from typing_extensions import Self

# Up to this rank, a LoHa joins the side branch. Its factors grow with the rank, to the size of the weight itself.
_MOST_STACKED_RANK = 128
_kitchen_lokr = getattr(comfy_kitchen, "lokr_bypass", None)  # Newer kitchens have a kernel for it.


def _can_multiply(matrices: tuple[torch.Tensor, ...]) -> bool:
    return all(left.shape[1] == right.shape[0] for left, right in pairwise(matrices))


class Form:
    """A change to a weight, as the matrices that an adapter's file holds."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self.tensors = tensors

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def is_consistent(self) -> bool:
        """Whether its tensors fit each other."""
        raise NotImplementedError

    @property
    def stacked_rank(self) -> int:
        """The rank that it takes in a side branch. 0 if it runs on its own, through `multiply`."""
        return 0

    @property
    def is_cheap(self) -> bool:
        """Whether running it beside the kernel beats a float matmul on the patched weight."""
        return True

    def as_low_rank(self) -> tuple[LowRank, float]:
        """A pair of factors and a scale for their product, for a form with a `stacked_rank`."""
        raise NotImplementedError

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """`x @ delta().T` for a 2-D `x`, for a form with no `stacked_rank`."""
        raise NotImplementedError

    def delta(self) -> torch.Tensor:
        """The change itself, [N, K]."""
        raise NotImplementedError

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        return type(self)(*(tensor.to(device, dtype) for tensor in self.tensors))

    def has_same_tensors(self, other: Form) -> bool:
        return type(self) is type(other) and list(map(id, self.tensors)) == list(map(id, other.tensors))


class LowRank(Form):
    """`up @ down`, with `up` [N, rank] and `down` [rank, K]: a LoRA, or SVDQuant's unrounded term."""

    def __init__(self, up: torch.Tensor, down: torch.Tensor) -> None:
        super().__init__(up, down)
        self.up, self.down = up, down

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    @property
    def is_consistent(self) -> bool:
        return _can_multiply(self.tensors)

    @property
    def stacked_rank(self) -> int:
        return self.down.shape[0]

    def as_low_rank(self) -> tuple[LowRank, float]:
        return self, 1.0

    def delta(self) -> torch.Tensor:
        return self.up @ self.down


class Hadamard(Form):
    """A LoHa: `(up, down, up, down)`. Two LoRAs multiplied elementwise are one LoRA, and their ranks multiply."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.tensors[0].shape[0], self.tensors[1].shape[1]

    @property
    def is_consistent(self) -> bool:
        first, second = LowRank(*self.tensors[:2]), LowRank(*self.tensors[2:])
        return first.is_consistent and second.is_consistent and first.shape == second.shape

    @property
    def _rank(self) -> int:
        return self.tensors[1].shape[0] * self.tensors[3].shape[0]

    @property
    def stacked_rank(self) -> int:
        return self._rank if self._rank <= _MOST_STACKED_RANK else 0

    @property
    def is_cheap(self) -> bool:
        # The quantized GEMM itself costs about half of the float one.
        return self.stacked_rank > 0 or 2 * self._rank * sum(self.shape) <= math.prod(self.shape)

    def _expanded(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        # Trained factors are small, and their products would underflow in fp16.
        peaks = [tensor.abs().amax().float().clamp(min=1e-30) for tensor in self.tensors]
        up1, down1, up2, down2 = (tensor.float() / peak for tensor, peak in zip(self.tensors, peaks, strict=True))
        down = (down1.unsqueeze(1) * down2.unsqueeze(0)).flatten(0, 1)
        up = (up1.unsqueeze(2) * up2.unsqueeze(1)).flatten(1)
        return down, up, torch.stack(peaks).prod()

    def as_low_rank(self) -> tuple[LowRank, float]:
        down, up, scale = self._expanded()
        return LowRank(up, down), scale.item()

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        down, up, scale = self._expanded()
        return F.linear(F.linear(x, down.to(x.dtype)).mul_(scale), up.to(x.dtype))

    def delta(self) -> torch.Tensor:
        up1, down1, up2, down2 = self.tensors
        return (up1 @ down1).mul_(up2 @ down2)


class Kronecker(Form):
    """A LoKr: `(outer, inner)`, or `(outer, up, down)` where `inner` is `up @ down`.

    The input is cut into as many pieces as `outer` has columns. `outer` mixes the pieces and `inner` maps each one.
    """

    @property
    def shape(self) -> tuple[int, int]:
        outer, *inner = self.tensors
        return outer.shape[0] * inner[0].shape[0], outer.shape[1] * inner[-1].shape[1]

    @property
    def is_consistent(self) -> bool:
        return _can_multiply(self.tensors[1:])

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        outer, inner, *down = self.tensors
        if _kitchen_lokr is not None and not down:
            return _kitchen_lokr(x, outer, inner)
        pieces = x.unflatten(1, (outer.shape[1], -1))
        if down:
            pieces = F.linear(pieces, down[0])
        return F.linear(torch.matmul(outer, pieces), inner).flatten(1)

    def delta(self) -> torch.Tensor:
        outer, *inner = self.tensors
        return torch.kron(outer.contiguous(), reduce(torch.mm, inner).contiguous())


class FactoredKronecker(Kronecker):
    """A LoKr whose `outer` is stored as two factors, which come first. They are tiny, and are multiplied out."""

    def _multiplied(self) -> Kronecker:
        up, down, *inner = self.tensors
        return Kronecker(up.float() @ down.float(), *inner)

    @property
    def shape(self) -> tuple[int, int]:
        up, down, *inner = self.tensors
        return up.shape[0] * inner[0].shape[0], down.shape[1] * inner[-1].shape[1]

    @property
    def is_consistent(self) -> bool:
        return _can_multiply(self.tensors[:2]) and _can_multiply(self.tensors[2:])

    def to(self, device: torch.device, dtype: torch.dtype) -> Kronecker:  # type: ignore[override]
        return self._multiplied().to(device, dtype)
