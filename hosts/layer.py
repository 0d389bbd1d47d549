"""How a quantized linear layer runs in a host: smoothing, the kernel, and its LoRAs."""

from __future__ import annotations

from typing import Protocol

import torch
import torch.nn.functional as F

from ..ops.kernels.call import activate
from ..ops.linear import linear
from ..ops.lora.adapter import Adapter
from ..ops.lora.forms import LowRank
from ..ops.lora.side_branch import SideBranch
from ..ops.lora.stack import Stack
from ..ops.tensor.traceable import dequantized


class Rewrite(Protocol):
    """Patches that cannot run beside the kernel. They are applied to the dequantized weight on every call."""

    nbytes: int  # What they keep on the device.
    step: int  # For scheduled strengths.

    def __call__(self, weight: torch.Tensor) -> torch.Tensor: ...


def float_weight(weight: torch.Tensor, pre_quant_scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """The weight that the layer had before smoothing, which is the one that LoRAs were trained against."""
    values = dequantized(weight.to(dtype))
    return values if pre_quant_scale is None else values * pre_quant_scale.to(values.device, dtype)


class PackedLayer:
    """A mixin for a host's linear module whose weight is a `QuantizedTensor`, in our layouts or kitchen's.

    The LoRA attributes are not buffers, so offloading and block swap leave them on the device.
    """

    pre_quant_scale: torch.Tensor | None
    low_rank: Adapter | None = None  # The part of the weight that an SVDQuant file keeps out of its codes.
    stack: Stack | None = None
    rewrite: Rewrite | None = None
    lora_note: str = ""  # For the report. It outlives the LoRA's tensors, which an unload frees.
    left_kernel: bool = False  # Likewise: the last run patched a dequantized weight.
    _resting_branch: SideBranch | None = None  # `low_rank` alone, for as long as no stack holds it.
    layer_key: torch.Tensor | None = None  # See `ops.linear.linear`.

    @property
    def side_branch(self) -> SideBranch | None:
        return None if self.stack is None else self.stack.branch

    def forget_weight(self) -> None:
        """For when the weight gets other values, and not merely moves: kernels drop what they know of it."""
        self.layer_key = torch.empty(0, device="cpu")

    def keep_low_rank(self, down: torch.Tensor, up: torch.Tensor) -> None:
        """Adds `up @ down` to the weight for good. Like a LoRA, it acts on the input before smoothing."""
        branch = SideBranch.of([Adapter(LowRank(up, down))], (len(up), down.shape[1]), down.device, down.dtype)
        rank = len(down)
        factors = LowRank(branch.up[:rank].t(), branch.down.t()[:rank])  # One copy in memory serves both.
        self.low_rank, self._resting_branch = Adapter(factors), branch

    def _low_rank_like(self, values: torch.Tensor) -> torch.Tensor | None:
        return None if self.low_rank is None else self.low_rank.form.to(values.device, values.dtype).delta()

    def values(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The whole float weight that `weight` stands for in this layer, before any patch."""
        values = float_weight(weight, self.pre_quant_scale, dtype)
        low_rank = self._low_rank_like(values)
        return values if low_rank is None else low_rank.add_(values)

    def without_low_rank(self, values: torch.Tensor) -> torch.Tensor:
        """The part of a whole weight that the codes have to hold."""
        low_rank = self._low_rank_like(values)
        return values if low_rank is None else values - low_rank

    def run(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        step: torch.Tensor | None = None,
        input_act: str | None = None,
    ) -> torch.Tensor:
        """The layer's result for `input_act(x)`. The host has brought `weight` and `bias` to `x`'s device."""
        if self.rewrite is not None:
            patched = self.rewrite(self.values(weight, torch.float32))
            return F.linear(activate(x, input_act), patched.to(x.dtype), None if bias is None else bias.to(x.dtype))
        if self.stack is None or self.stack.is_branch_alone:
            branch = self._resting_branch if self.stack is None else self.stack.branch
            branch = None if branch is None else branch.at(step)
            return self.multiply(x, weight, bias, self.pre_quant_scale, branch, input_act)

        def multiply(
            x: torch.Tensor, bias: torch.Tensor | None, gain: torch.Tensor | None, branch: SideBranch | None
        ) -> torch.Tensor:
            smoothing = self.pre_quant_scale
            if gain is not None:
                smoothing = gain if smoothing is None else gain * smoothing.to(gain.device)
            return self.multiply(x, weight, bias, smoothing, None if branch is None else branch.at(step), None)

        return self.stack.run(multiply, activate(x, input_act), bias, step)

    def multiply(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        smoothing: torch.Tensor | None,
        branch: SideBranch | None,
        input_act: str | None,
    ) -> torch.Tensor:
        return linear(
            x, weight, bias, smoothing=smoothing, branch=branch, input_act=input_act, layer_key=self.layer_key
        )

    def go_to_step(self, step: int) -> None:
        """For hosts with scheduled strengths, outside compiled code. A stack follows the `step` given to `run`."""
        if self.rewrite is not None:
            self.rewrite.step = step

    @property
    def is_more_than_its_weight(self) -> bool:
        """Whether code that multiplies by `weight` itself would get a wrong result."""
        return any(part is not None for part in (self.pre_quant_scale, self.low_rank, self.stack, self.rewrite))

    @property
    def lora_bytes(self) -> int:
        return sum(part.nbytes for part in (self.stack, self.rewrite) if part is not None)

    def free_lora(self) -> None:
        self.stack = self.rewrite = None
