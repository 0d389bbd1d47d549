"""A model with one block for each kind of layer that `load_model` keeps packed."""

import torch
from safetensors.torch import save_file
from torch import nn

from . import reference
from .dialect_writers import modelopt_svdquant
from .integer_layers import HOST_WRITERS

WRITERS = {
    "fp8-tensor": reference.comfy_fp8,
    "fp8-channel": reference.musubi_channel,
    "fp8-block": reference.musubi_block,
    "fp8-tile": reference.deepseek_tiles,
    "mxfp8": reference.comfy_mxfp8,
    "nvfp4": reference.comfy_nvfp4,
    "smoothed": reference.smoothed_nvfp4,
    "svdquant": modelopt_svdquant,
    **HOST_WRITERS,
}
WIDTH = 256


def inputs():
    return torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(1))


class Stack(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(count))
        # The first has padded codes. The second has fewer rows than three ranks.
        self.head = nn.Sequential(nn.Linear(WIDTH, 75), nn.Linear(75, 2))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def write_stack(path, kinds, seed=0):
    """Returns the float twin. ModelOpt's SVDQuant cannot share a file with other producers' layers."""
    torch.manual_seed(seed)
    twin = Stack(len(kinds))
    layers = [f"blocks.{index}.1" for index in range(len(kinds))]
    writers = [WRITERS[kind] for kind in kinds]
    if "svdquant" not in kinds:
        layers, writers = [*layers, "head.0", "head.1"], [*writers, reference.comfy_nvfp4, reference.comfy_fp8]
    stored = values = twin.state_dict()
    for layer, writer in zip(layers, writers, strict=True):
        tensors, value = writer(values[f"{layer}.weight"])
        stored = stored | {f"{layer}.{suffix}": tensor for suffix, tensor in tensors.items()}
        values = values | {f"{layer}.weight": value}
    save_file(stored, path)
    twin.load_state_dict(values)
    return twin


MIXES = {"mixed": [kind for kind in WRITERS if kind != "svdquant"], "svdquant": ["svdquant"]}
