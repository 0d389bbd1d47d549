"""How a quantized linear layer runs in a host: smoothing, the kernel, and its LoRAs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F

from ..loaders.errors import CheckpointError
from ..ops.kernels.call import activate, smooth
from ..ops.linear import linear
from ..ops.lora.adapter import Adapter
from ..ops.lora.forms import LowRank
from ..ops.lora.side_branch import SideBranch
from ..ops.lora.stack import Stack
from ..ops.packed import PackedWeight, crop_padding
from ..ops.tensor.custom_ops import dequantize

# SVDQuant's low-rank term: `down` [rank, K] and `up` [N, rank]. Like a LoRA, it acts on the input before smoothing.
Factors = tuple[torch.Tensor, torch.Tensor]


class Rewrite(Protocol):
    """Patches that cannot run beside the kernel. They are applied to the dequantized weight on every call."""

    nbytes: int  # What they keep on the device.
    step: int  # For scheduled strengths.

    def __call__(self, weight: torch.Tensor) -> torch.Tensor: ...


def _product(low_rank: Factors, like: torch.Tensor) -> torch.Tensor:
    """`up @ down` in the shape of `like`, whose codes may be padded."""
    down, up = (factor.to(like.device, like.dtype) for factor in low_rank)
    return F.pad(up @ down, (0, like.shape[1] - down.shape[1], 0, like.shape[0] - up.shape[0]))


def float_weight(
    weight: torch.Tensor, smoothing: torch.Tensor | None, dtype: torch.dtype, low_rank: Factors | None = None
) -> torch.Tensor:
    """weight * smoothing + up @ down: the layer's whole weight, which is the one that LoRAs were trained against.

    weight: [N, K], quantized or not. smoothing: the file's `pre_quant_scale`, [K].
    """
    values = dequantize(weight.to(dtype))
    if smoothing is not None:
        values = values * F.pad(smoothing.to(values.device, dtype), (0, values.shape[-1] - len(smoothing)))
    return values if low_rank is None else _product(low_rank, values).add_(values)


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
    _resting_branch: SideBranch | None = None  # `low_rank` alone, for as long as no stack holds it.
    layer_key: torch.Tensor | None = None  # See `ops.linear.linear`.
    multiply = staticmethod(linear)

    @property
    def side_branch(self) -> SideBranch | None:
        return None if self.stack is None else self.stack.branch

    def forget_weight(self) -> None:
        """For when the weight gets other values, and not merely moves: kernels drop what they know of it."""
        self.layer_key = torch.empty(0, device="cpu")

    def keep_low_rank(self, down: torch.Tensor, up: torch.Tensor) -> None:
        """Adds `up @ down` to the weight for good."""
        branch = SideBranch.of([Adapter(LowRank(up, down))], (len(up), down.shape[1]), down.device, down.dtype)
        rank = len(down)
        factors = LowRank(branch.up[:rank].t(), branch.down.t()[:rank])  # One copy in memory serves both.
        self.low_rank, self._resting_branch = Adapter(factors), branch

    @property
    def factors(self) -> Factors | None:
        """Those that `keep_low_rank` was given."""
        if self.low_rank is None:
            return None
        up, down = self.low_rank.form.tensors
        return down, up

    def values(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The whole float weight that `weight` stands for in this layer, before any patch."""
        return float_weight(weight, self.pre_quant_scale, dtype, self.factors)

    def without_low_rank(self, values: torch.Tensor) -> torch.Tensor:
        """The part of a whole weight that the codes have to hold."""
        return values if self.factors is None else values - _product(self.factors, values)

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
