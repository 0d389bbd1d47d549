"""This pack's own declaration, which `serialize.py` writes for layers that ComfyUI's formats cannot hold."""

from ...ops.scheme import ACTIVATION_MODES, PER_CHANNEL, PER_TENSOR, Scheme
from ..errors import shortened
from ..serialize import OWN_FORMAT, OWN_FORMAT_VERSION
from ..spec import LayerSpec
from .canonical import Grouped, fp8_spec, matrix_shape, two_level_nvfp4
from .stored import Source, Specs, StoredLayer


def claims(layer: StoredLayer) -> bool:
    return layer.format == OWN_FORMAT


def _spec(layer: StoredLayer) -> LayerSpec:
    version, layout = layer.declaration.get("version"), layer.declaration.get("layout")
    if type(version) is int and version > OWN_FORMAT_VERSION:
        cause = f"A newer quantloader wrote it (format version {version}; this one reads {OWN_FORMAT_VERSION})."
        raise layer.error(cause, "Please update the pack.")
    block, activations = layer.sizes("block"), layer.declaration.get("activations", "auto")
    damaged = layer.error(f"Its declaration is damaged: {shortened(str(layer.declaration))}.")
    if version != OWN_FORMAT_VERSION or block is None or activations not in ACTIVATION_MODES:
        raise damaged

    if layout == "fp8":
        codes, scale = layer.need("weight"), layer.need("weight_scale")
        shape = matrix_shape(layer, codes)
        if (scale.shape or (1, 1)) != Scheme("fp8", "e4m3", shape, block).grid:
            raise layer.wrong_shape(scale, shape)
        return fp8_spec(layer, codes, layer.floats(scale), block, layer.input_scale(), activations)
    if layout == "nvfp4" and block in (PER_TENSOR, PER_CHANNEL):
        item = two_level_nvfp4(layer)
    elif layout == "mxfp8" and block == PER_TENSOR:
        item = Grouped(
            layer, "mxfp8", layer.need("weight"), layer.need("weight_scale"), input_scale=layer.input_scale()
        )
    else:
        raise damaged
    return item.spec(swizzled=True, activations=activations)


def read(layers: list[StoredLayer], source: Source) -> Specs:
    source.producers["quantloader"] += len(layers)
    return ((layer, _spec(layer)) for layer in layers)
