"""FP8 from optimum-quanto: `weight._data` times `weight._scale`."""

from ..evidence.tiles import Scaled
from ..stored.layer import Dialect, Specs, StoredFile, StoredLayer
from .scaled_fp8 import fp8_specs

_CODES, _SCALE = "weight._data", "weight._scale"


def claims(layer: StoredLayer) -> bool:
    return _CODES in layer.parts


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["optimum-quanto"] += len(layers)
    source.evidence.append(f"{_CODES} is optimum-quanto's. Outputs stay unquantized, so they need no output_scale.")
    items = []
    for layer in layers:
        codes = layer.need(_CODES)
        if not codes.is_fp8:
            cause = "It is in one of optimum-quanto's integer formats."
            raise layer.error(cause, "Load it with optimum-quanto, or use an FP8 or NVFP4 version of the model.")
        layer.take("output_scale")
        items.append(Scaled(layer, codes, layer.need(_SCALE)))
    return fp8_specs(items, source)


DIALECT = Dialect(
    claims,
    read,
    code_keys=(_CODES,),
    scale_keys=(_SCALE,),
    methods=("quanto",),
    settings=("weights", "weights_dtype", "activations"),
)
