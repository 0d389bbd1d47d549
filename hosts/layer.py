"""How a quantized linear layer runs in a host: smoothing, the kernel, and its LoRAs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from ..loaders.corrections import Corrections
from ..loaders.errors import CheckpointError
from ..ops.kernels.call import activate, smooth
from ..ops.linear import linear
from ..ops.lora.adapter import Adapter
from ..ops.lora.forms import LowRank
from ..ops.lora.side_branch import SideBranch
from ..ops.lora.stack import Stack
from ..ops.packed import PackedWeight, crop_padding
from ..ops.tensor.layout import merge_into_tensor


class Rewrite(Protocol):
    """Patches that cannot run beside the kernel. They are applied to the dequantized weight on every call."""

    nbytes: int  # What they keep on the device.
    step: int  # For scheduled strengths.

    def __call__(self, weight: torch.Tensor) -> torch.Tensor: ...


def shape_error(held: Sequence[int], wanted: Sequence[int], path: str, layer: str) -> CheckpointError:
    cause = f"The weight is {'x'.join(map(str, held))}, but the model needs {'x'.join(map(str, wanted))}."
    return CheckpointError(path, cause, "Check that the file was made for this model.", layer)


def fit_weight(weight: PackedWeight, shape: Sequence[int], path: str, layer: str) -> PackedWeight:
    """The weight without its padding, given the shape that the model has for it. Any other difference raises."""
    fitted = crop_padding(weight, (shape[0], shape[1])) if len(shape) == 2 else None
    if fitted is None:
        raise shape_error(weight.scheme.shape, shape, path, layer)
    return fitted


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
    multiplied_by_hand = False  # Likewise: other code computed with `whole_weight`, and so with no fast kernel.
    _resting_branch: SideBranch | None = None  # `low_rank` alone, for as long as no stack holds it.
    layer_key: torch.Tensor | None = None  # See `ops.linear.linear`.
    multiply = staticmethod(linear)

    @property
    def side_branch(self) -> SideBranch | None:
        return None if self.stack is None else self.stack.branch

    def forget_weight(self) -> None:
        """For when the weight gets other values, and not merely moves: kernels drop what they know of it."""
        self.layer_key = torch.empty(0, device="cpu")

    def keep_low_rank(self, term: LowRank) -> None:
        """Adds `up @ down` to the weight for good."""
        branch, rank = SideBranch.of([Adapter(term)], term.shape, term.down.device, term.down.dtype), term.stacked_rank
        factors = LowRank(branch.up[:rank].t(), branch.down.t()[:rank])  # One copy in memory serves both.
        self.low_rank, self._resting_branch = Adapter(factors), branch

    @property
    def corrections(self) -> Corrections:
        return Corrections(self.pre_quant_scale, None if self.low_rank is None else self.low_rank.form.as_low_rank()[0])

    def values(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The float weight that `weight` stands for in this layer, before any patch."""
        return self.corrections.whole_weight(weight, dtype)

    def whole_weight(self, weight: torch.Tensor, dtype: torch.dtype, step: torch.Tensor | None = None) -> torch.Tensor:
        """The same with the layer's patches, for code that multiplies by it. A stack makes it of the identity."""
        if self.rewrite is not None:
            return self.rewrite(self.values(weight, torch.float32)).to(dtype)
        if self.stack is None:
            return self.values(weight, dtype)
        smoothed = Corrections(self.pre_quant_scale).whole_weight(weight, dtype)  # The stack has the low-rank term.

        def multiply(
            identity: torch.Tensor, _: torch.Tensor | None, gain: torch.Tensor | None, branch: SideBranch | None
        ) -> torch.Tensor:
            y = smooth(smoothed, gain).t().clone(memory_format=torch.contiguous_format)
            return y if branch is None else branch.at(step).add_to(y, identity)

        identity = torch.eye(smoothed.shape[1], dtype=dtype, device=smoothed.device)
        return self.stack.run(multiply, identity, None, step).t().contiguous()

    def requantize(self, values: torch.Tensor, like: QuantizedTensor) -> QuantizedTensor:
        """A whole weight as codes in the format of `like`."""
        return merge_into_tensor(self.corrections.without_low_rank(values), like, self.pre_quant_scale)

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
        smoothing, key = self.pre_quant_scale, self.layer_key
        if self.stack is None or self.stack.is_branch_alone:
            branch = self._resting_branch if self.stack is None else self.stack.branch
            if branch is not None and step is not None:
                branch = branch.at(step)
            return self.multiply(
                x, weight, bias, smoothing=smoothing, branch=branch, input_act=input_act, layer_key=key
            )

        def multiply(
            x: torch.Tensor, bias: torch.Tensor | None, gain: torch.Tensor | None, branch: SideBranch | None
        ) -> torch.Tensor:
            gain = smoothing if gain is None else smooth(gain, smoothing)
            branch = None if branch is None else branch.at(step)
            return self.multiply(x, weight, bias, smoothing=gain, branch=branch, input_act=None, layer_key=key)

        return self.stack.run(multiply, activate(x, input_act), bias, step)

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
