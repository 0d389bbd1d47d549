"""How a packed linear layer runs in a host: smoothing, the kernel, and its LoRAs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from ...ops.adapters.side_branch import SideBranch
from ...ops.layer_call import layer_linear


@dataclass(frozen=True)
class Rewrite:
    """Patches that have no low-rank form. They are applied to the dequantized weight on every call."""

    apply: Callable[[torch.Tensor], torch.Tensor]
    nbytes: int  # What they keep on the device.


def float_weight(weight: torch.Tensor, pre_quant_scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """The weight that the layer had before smoothing, which is the one that LoRAs were trained against."""
    values = weight.to(dtype)
    if isinstance(values, QuantizedTensor):
        values = values.dequantize()
    return values if pre_quant_scale is None else values * pre_quant_scale.to(values.device, dtype)


class PackedLayer:
    """A mixin for a host's linear module whose weight is a `QuantizedTensor`.

    The LoRA attributes are not buffers, so offloading and block swap leave them on the device.
    """

    pre_quant_scale: torch.Tensor | None
    side_branch: SideBranch | None = None
    rewrite: Rewrite | None = None
    lora_note: str = ""  # For the report. It outlives the LoRA's tensors, which an unload frees.
    left_kernel: bool = False  # Likewise: the last run patched a dequantized weight.

    def run(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, step: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`weight` and `bias` are this layer's, brought to `x`'s device by the host."""
        smoothing = self.pre_quant_scale
        if self.rewrite is not None:
            patched = self.rewrite.apply(float_weight(weight, smoothing, torch.float32))
            return F.linear(x, patched.to(x.dtype), None if bias is None else bias.to(x.dtype))
        return layer_linear(x, weight, bias, smoothing=smoothing, branch=self.side_branch, step=step)

    @property
    def lora_bytes(self) -> int:
        return sum(part.nbytes for part in (self.side_branch, self.rewrite) if part is not None)

    def free_lora(self) -> None:
        self.side_branch = self.rewrite = None
