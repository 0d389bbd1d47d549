"""One call of a linear layer, with all that a kernel may take in."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from .. import devices
from ..lora.side_branch import SideBranch

Weight = TypeVar("Weight")
Prepared = TypeVar("Prepared")

# How a LoRA reached the result: added to the output, to the weight, or as further columns of the GEMM.
BESIDE, FOLDED, APPENDED = "beside", "folded", "appended"

INPUT_ACTS = ("gelu_tanh", "swiglu")  # By comfy-kitchen's names.

# Tensors are the keys, since nothing else keeps its identity through a custom op.
_prepared = WeakTensorKeyDictionary()


def activate(x: torch.Tensor, input_act: str | None) -> torch.Tensor:
    """SwiGLU takes [..., 2K], the gate first, and gives [..., K]."""
    if input_act is None:
        return x
    if input_act == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    if input_act == "swiglu":
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)
    raise ValueError(f"input_act is {input_act!r}, and must be one of {', '.join(INPUT_ACTS)}.")


def smooth(x: torch.Tensor, smoothing: torch.Tensor | None) -> torch.Tensor:
    return x if smoothing is None else x * smoothing.to(x.device, x.dtype)


def forget_prepared() -> None:
    """For code that has changed a weight's values in place."""
    _prepared.clear()


@dataclass(slots=True)
class Call(Generic[Weight]):
    """y = (a * smoothing) @ weight.T + bias + branch(a), where a = input_act(x)."""

    x: torch.Tensor  # [M, K] with M > 0 and any strides. [M, 2K] for SwiGLU.
    weight: Weight  # [N, K]
    bias: torch.Tensor | None  # [N], of x's dtype.
    layer_key: torch.Tensor  # Any tensor that lives as long as the weight keeps its values.
    smoothing: torch.Tensor | None = None  # [K]
    branch: SideBranch | None = None
    input_act: str | None = None
    is_long: bool = False  # There are tokens enough to repay taking the branch into the GEMM.
    lora_way: str = ""  # Set by the code that applies the branch.

    def add_branch(self, y: torch.Tensor, activated: torch.Tensor) -> torch.Tensor:
        """Adds the branch to the output, unless the kernel has taken it in."""
        if self.branch is not None and self.lora_way in ("", BESIDE):
            self.branch.add_to(y, activated)
            self.lora_way = BESIDE
        return y

    def unsmoothed_down(self) -> torch.Tensor:
        """The branch's first factor for the smoothed input, [K, rank]. A zero in the smoothing leaves it not finite."""
        assert self.branch is not None
        down = self.branch.down.to(self.x.device)
        return down if self.smoothing is None else down / self.smoothing.to(down.device, torch.float32)[:, None]

    def prepare_once(self, name: Hashable, prepare: Callable[[], Prepared]) -> Prepared | None:
        """What `prepare` gave on the first call with this weight and these LoRA strengths.

        It may wait for the GPU, which the recording of a CUDA graph forbids. There the answer is None.
        """
        layer = _prepared.get(self.layer_key)
        if layer is None:
            layer = _prepared[self.layer_key] = WeakTensorKeyDictionary()
        known: dict[Any, Any] = layer.setdefault(self.layer_key if self.branch is None else self.branch.gains, {})
        key = name, self.x.device
        if key not in known:
            with devices.lasting_allocations():
                known[key] = None if devices.is_capturing(self.x.device) else prepare()
        return known[key]
