"""The kinds of file that are compared. Every linear layer of a block is in the file's format."""

import json
from typing import NamedTuple

import torch

from quantloader.loaders.checkpoint import KitchenLayerSpec
from quantloader.loaders.save import layer_tensors
from quantloader.ops.formats import FORMATS
from quantloader.ops.packed import PackedWeight
from quantloader.ops.scheme import Scheme
from support.fake_layers import empty, fake_weight

INT8 = "int8-convrot"


class File(NamedTuple):
    format: str
    has_input_scale: bool = False
    full_precision: bool = False

    def scheme(self, shape: tuple[int, int]) -> Scheme:
        record = next(record for record in FORMATS.values() if self.format in record.variants)
        return Scheme(record.name, record.codes, shape, record.variants[self.format], self.full_precision)

    def weight(self, shape: tuple[int, int]) -> PackedWeight | KitchenLayerSpec:
        """A layer, as our loader hands it to ComfyUI."""
        if self.format != INT8:
            return fake_weight(self.scheme(shape), self.has_input_scale)
        group = next(size for size in (256, 64, 16) if shape[1] % size == 0)
        declaration = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group}
        tensors = {"weight": empty(*shape, dtype=torch.int8), "weight_scale": empty(shape[0], 1, dtype=torch.float32)}
        return KitchenLayerSpec("int8_tensorwise", shape, shape[0] * shape[1], declaration, tensors.copy, None)

    def stored(self, shape: tuple[int, int]) -> dict[str, torch.Tensor]:
        """The same layer's tensors, as ComfyUI's own loader takes them."""
        weight = self.weight(shape)
        if isinstance(weight, PackedWeight):
            return layer_tensors("", weight)
        marker = json.dumps(weight.declaration).encode()
        return weight.stored() | {"comfy_quant": torch.tensor(list(marker), dtype=torch.uint8)}


# MXFP8 has no input_scale to vary: neither side reads one.
READ_BY_STOCK = {
    "fp8": File("fp8-tensor"),
    "fp8+scale": File("fp8-tensor", has_input_scale=True),
    "fp8-full": File("fp8-tensor", full_precision=True),
    "int8": File(INT8),
    "mxfp8": File("mxfp8"),
    "nvfp4": File("nvfp4"),
    "nvfp4+scale": File("nvfp4", has_input_scale=True),
}
OURS_ALONE = {name: File(name) for name in ("fp8-channel", "fp8-block", "fp8-tile")}
FILES = READ_BY_STOCK | OURS_ALONE
