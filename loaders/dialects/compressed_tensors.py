"""NVFP4 under compressed-tensors' names: `weight_packed`, low nibble first, and global scales that divide.

Its own scales are in row order. FastVideo uses the same names for swizzled ones. FP8 and MXFP8 layers have the usual
key names, and are read by `scaled` and `lookalikes`.
"""

from ..evidence.scale_order import order_of, tested_order
from ..files.config import COMPRESSED_TENSORS
from ..stored.grouped import Grouped, codes_per_byte, formats_held
from ..stored.layer import Dialect, Specs, StoredFile, StoredLayer

_FASTVIDEO_METHOD = "nvfp4"
_SETTINGS = """
    config_groups format global_compression_ratio ignore kv_cache_scheme quantization_status version
    dynamic num_bits observer observer_kwargs strategy symmetric type scale_dtype zp_dtype block_structure
    targets weights input_activations output_activations
"""


def claims(layer: StoredLayer) -> bool:
    return "weight_packed" in layer.parts


def _grouped(layer: StoredLayer) -> Grouped:
    codes, scales = layer.need("weight_packed"), layer.need("weight_scale")
    held = formats_held(codes, scales, "weight_global_scale" in layer.parts)
    # Byte scales under no global scale are exponents.
    needs_global_scale = scales.is_fp8 or "weight_global_scale" in layer.parts
    format = next((f for f in held if codes_per_byte(f) > 1 and f.stores_float_scale == needs_global_scale), None)
    if format is None:
        cause = "It is in one of compressed-tensors' integer or MXFP4 formats."
        raise layer.error(cause, "Use an FP8 or NVFP4 version of the model.")
    if not format.stores_float_scale:
        return Grouped(layer, format, codes, scales)
    scale = layer.scalar(layer.need("weight_global_scale"), inverted=True)
    return Grouped(layer, format, codes, scales, scale, layer.input_scale("input_global_scale", inverted=True))


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    items = [_grouped(layer) for layer in layers]
    source.producers["FastVideo" if source.sidecar.method == _FASTVIDEO_METHOD else COMPRESSED_TENSORS] += len(layers)
    source.evidence.append("weight_packed is compressed-tensors' name for codes with the low nibble first.")
    declared = source.sidecar.declared_order()
    swizzled = tested_order(items, source, bool(declared), "its key names" if declared is None else "its config")
    for item in items:
        yield item.layer, item.spec(swizzled=order_of(item, swizzled), low_first=True)


DIALECT = Dialect(
    claims,
    read,
    code_keys=("weight_packed",),
    scale_keys=("weight_scale", "weight_global_scale"),
    methods=("compressed-tensors", "compressed_tensors", _FASTVIDEO_METHOD),
    settings=tuple(_SETTINGS.split()),
)
