"""What a file keeps beside a layer's codes: AWQ's smoothing, and SVDQuant's low-rank term."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..ops.kernels.call import smooth
from ..ops.lora.forms import LowRank
from ..ops.tensor.custom_ops import dequantize

SMOOTHING = "pre_quant_scale"
LOW_RANK_KEYS = DOWN, UP = "svdquant_lora_a", "svdquant_lora_b"


@dataclass(frozen=True)
class Corrections:
    """The layer's whole weight is `codes * smoothing + up @ down`. That is the one that LoRAs were trained against.

    Like a LoRA, the term acts on the layer's own input. In a file it acts on the smoothed one.
    """

    smoothing: torch.Tensor | None = None  # [K]
    low_rank: LowRank | None = None

    @classmethod
    def from_stored(cls, tensors: Mapping[str, torch.Tensor]) -> Corrections:
        """From a file's tensors, by their suffixes."""
        smoothing = tensors.get(SMOOTHING)
        if DOWN not in tensors:
            return cls(smoothing)
        return cls(smoothing, LowRank(tensors[UP], smooth(tensors[DOWN], smoothing)))

    @property
    def is_empty(self) -> bool:
        return self.smoothing is None and self.low_rank is None

    def stored(self) -> dict[str, torch.Tensor]:
        tensors = {} if self.smoothing is None else {SMOOTHING: self.smoothing}
        if self.low_rank is None:
            return tensors
        down = self.low_rank.down
        if self.smoothing is not None:
            smoothing = self.smoothing.to(down.device, torch.float32)[: down.shape[1]]
            down = torch.where(smoothing == 0, 0, down / smoothing).to(down.dtype)
        return tensors | {DOWN: down.contiguous(), UP: self.low_rank.up.contiguous()}

    def _term(self, like: torch.Tensor) -> torch.Tensor:
        """`up @ down` in the shape of `like`, whose codes may be padded."""
        assert self.low_rank is not None
        term = self.low_rank.to(like.device, like.dtype).delta()
        return F.pad(term, (0, like.shape[1] - term.shape[1], 0, like.shape[0] - term.shape[0]))

    def whole_weight(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """weight: [N, K], quantized or not."""
        values = dequantize(weight.to(dtype))
        if self.smoothing is not None:
            values = smooth(values, F.pad(self.smoothing, (0, values.shape[-1] - len(self.smoothing))))
        return values if self.low_rank is None else self._term(values).add_(values)

    def without_low_rank(self, whole: torch.Tensor) -> torch.Tensor:
        """The part of a whole weight that the codes and the smoothing have to hold."""
        return whole if self.low_rank is None else whole - self._term(whole)
