"""Packed weights of random bytes in any layout, with their float64 value worked out apart from our decoders."""

import torch
from comfy_kitchen.float_utils import to_blocked

from quantloader.ops.formats import FP8_DTYPES
from quantloader.ops.packed import PackedWeight

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def random_weight(scheme, seed=0):
    """Every finite code occurs, subnormals too. The padding is not zero, so a kernel that reads it shows."""
    generator = torch.Generator().manual_seed(seed)

    def random_bytes(low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, generator=generator)

    outputs, inputs = scheme.shape
    group = scheme.format.group
    rows, columns = (-(-length // group) * group for length in scheme.shape)
    if scheme.codes == "e2m1":
        qdata = random_bytes(0, 256, rows, columns // 2)
        value = E2M1[torch.stack([qdata // 16, qdata % 16], dim=2).flatten(1).long()]
    else:
        first_special = 0x7F if scheme.codes == "e4m3" else 0x7C
        qdata = random_bytes(0, first_special, rows, columns) + 0x80 * random_bytes(0, 2, rows, columns)
        value = qdata.view(FP8_DTYPES[scheme.codes]).double()

    block_scale = None
    if scheme.format_name != "fp8":
        is_mx = scheme.format_name == "mxfp8"
        groups = random_bytes(*((105, 115) if is_mx else (0, 0x7F)), rows, columns // group)
        factors = 2 ** (groups.double() - 127) if is_mx else groups.view(torch.float8_e4m3fn).double()
        value = value * factors.repeat_interleave(group, dim=1)
        block_scale = to_blocked(groups, flatten=False).contiguous()

    scale = (torch.rand(scheme.grid, generator=generator) + 0.5) / (float(value.abs().max()) + 1) / inputs**0.5
    if not scheme.format.stores_float_scale:
        scale = torch.ones(scheme.grid)
    block_rows, block_columns = scheme.block_shape
    spread = scale[torch.arange(outputs) // block_rows][:, torch.arange(inputs) // block_columns]
    return PackedWeight(scheme, qdata, scale, block_scale), value[:outputs, :inputs] * spread
