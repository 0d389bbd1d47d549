"""Cuts off the padding that a file's codes have and its model does not."""

from dataclasses import replace

from .packed import PackedWeight
from .swizzle import swizzle, unswizzle


def fitted(weight: PackedWeight, shape: tuple[int, int]) -> PackedWeight | None:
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
    group = scheme.traits.group
    kept_rows, kept_columns = scheme.traits.padded_shape(shape)
    if (kept_rows, kept_columns) != weight.padded_shape:  # Some producers pad further than the layout does.
        qdata = weight.qdata[:kept_rows, : kept_columns // per_byte].contiguous()
        block_scale = swizzle(unswizzle(weight.block_scale)[:kept_rows, : kept_columns // group])
        weight = replace(weight, qdata=qdata, block_scale=block_scale)
    return replace(weight, scheme=replace(scheme, shape=shape), scale=weight.scale[:rows])
