"""FP8 and INT8 from optimum-quanto: `weight._data` times `weight._scale`."""

import torch

from ..evidence.tiles import Scaled
from ..stored.layer import Dialect, Specs, StoredFile, StoredLayer
from .scaled import scaled_specs

_CODES, _SCALE = "weight._data", "weight._scale"


def claims(layer: StoredLayer) -> bool:
    return _CODES in layer.parts


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["optimum-quanto"] += len(layers)
    source.evidence.append(f"{_CODES} is optimum-quanto's. Outputs stay unquantized, so they need no output_scale.")
    items = []
    for layer in layers:
        codes = layer.need(_CODES)
        if not codes.is_fp8 and codes.dtype != torch.int8:
            cause = "It is in one of optimum-quanto's packed integer formats."
            raise layer.error(cause, "Load it with optimum-quanto, or use an 8-bit version of the model.")
        layer.take("output_scale")
        items.append(Scaled(layer, codes, layer.need(_SCALE)))
    return scaled_specs(items, source)


DIALECT = Dialect(
    claims,
    read,
    code_keys=(_CODES,),
    scale_keys=(_SCALE,),
    methods=("quanto",),
    settings=("weights", "weights_dtype", "activations"),
)
