"""NVFP4 from compressed-tensors: `weight_packed`, low nibble first, linear scales, and global scales that divide.

Its FP8 and MXFP8 layers have the usual key names, and are read by `scaled_fp8` and `lookalikes`.
"""

import torch

from ..evidence.config import COMPRESSED_TENSORS
from ..reading.canonical import Grouped
from ..reading.stored import Specs, StoredFile, StoredLayer


def claims(layer: StoredLayer) -> bool:
    return "weight_packed" in layer.parts


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers[COMPRESSED_TENSORS] += len(layers)
    source.evidence.append("weight_packed is compressed-tensors' NVFP4: low nibble first, linear scales.")
    for layer in layers:
        codes, scales = layer.need("weight_packed"), layer.need("weight_scale")
        if codes.dtype != torch.uint8 or (scales.dtype == torch.uint8 and "weight_global_scale" not in layer.parts):
            cause = "It is in one of compressed-tensors' integer or MXFP4 formats."
            raise layer.error(cause, "Use an FP8 or NVFP4 version of the model.")
        scale = layer.scalar(layer.need("weight_global_scale"), inverted=True)
        input_scale = layer.input_scale("input_global_scale", inverted=True)
        yield layer, Grouped(layer, "nvfp4", codes, scales, scale, input_scale).spec(swizzled=False, low_first=True)
