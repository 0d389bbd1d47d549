"""A quantized weight as plain tensors: the form that dialects produce and kernels consume."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from .scheme import Scheme
from .swizzle import swizzle, unswizzle


@dataclass(slots=True)
class PackedWeight:
    """A weight's value is its code, times its `block_scale` entry if the layout has one, times its `scale` entry.

    `qdata` and `block_scale` are contiguous uint8, because Apple and DirectML devices reject FP8 dtypes, as does
    Triton below sm_89. Their shapes are in the format's record, and padding is zero. `block_scale` is swizzled (see
    `swizzle.py`). Beside it, `scale` is per tensor, or per channel where parts with different scales were fused.
    A GGUF weight's `qdata` is the file's own blocks, with their scales inside.
    """

    scheme: Scheme
    qdata: torch.Tensor
    scale: torch.Tensor  # float32, of shape `scheme.grid`.
    block_scale: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None  # float32, 0-dim: the file's static tensor-level scale for activations.

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.qdata, self.scale, self.block_scale, self.input_scale) if t is not None)

    @property
    def padded_shape(self) -> tuple[int, int]:
        return self.scheme.format.value_shape(self.qdata.shape)

    def to(self, device: torch.device | str) -> PackedWeight:
        return PackedWeight(
            self.scheme,
            self.qdata.to(device),
            self.scale.to(device),
            None if self.block_scale is None else self.block_scale.to(device),
            None if self.input_scale is None else self.input_scale.to(device),
        )

    def with_policy(self, matmul: str, activations: str) -> PackedWeight:
        return replace(self, scheme=self.scheme.with_policy(matmul, activations))


def crop_padding(weight: PackedWeight, shape: tuple[int, int]) -> PackedWeight | None:
    """The weight at the shape that a model gives it, or None unless all that this cuts off is zero padding."""
    scheme = weight.scheme
    if shape == scheme.shape:
        return weight
    rows, columns = shape
    if weight.block_scale is None or rows > scheme.shape[0] or columns > scheme.shape[1]:
        return None
    per_byte, magnitude = scheme.code_type.per_byte, scheme.code_type.magnitude_mask
    if (weight.qdata[rows:] & magnitude).any() or (weight.qdata[:, -(-columns // per_byte) :] & magnitude).any():
        return None
    group = scheme.format.group
    kept_rows, kept_columns = scheme.format.padded_shape(shape)
    if (kept_rows, kept_columns) != weight.padded_shape:  # Some producers pad further than the layout does.
        qdata = weight.qdata[:kept_rows, : kept_columns // per_byte].contiguous()
        block_scale = swizzle(unswizzle(weight.block_scale)[:kept_rows, : kept_columns // group])
        weight = replace(weight, qdata=qdata, block_scale=block_scale)
    return replace(weight, scheme=replace(scheme, shape=shape), scale=weight.scale[:rows])
