"""This pack's own declaration, which `serialize.py` writes for layers that ComfyUI's formats cannot hold."""

from ...ops.formats import PER_CHANNEL, PER_TENSOR
from ...ops.scheme import Scheme
from ..errors import shortened
from ..reading.canonical import fp8_spec, matrix_shape, usual_mxfp8, usual_nvfp4
from ..reading.stored import Specs, StoredFile, StoredLayer
from ..serialize import OWN_FORMAT, OWN_FORMAT_VERSION
from ..spec import LayerSpec


def claims(layer: StoredLayer) -> bool:
    return layer.format == OWN_FORMAT


def _spec(layer: StoredLayer) -> LayerSpec:
    version, layout = layer.declaration.get("version"), layer.declaration.get("layout")
    if type(version) is int and version > OWN_FORMAT_VERSION:
        cause = f"A newer quantloader wrote it (format version {version}; this one reads {OWN_FORMAT_VERSION})."
        raise layer.error(cause, "Please update the pack.")
    block = layer.sizes("block")
    if version == OWN_FORMAT_VERSION and block is not None:
        if layout == "fp8":
            # The converter's fp8-block files keep Musubi's key and its trailing axis.
            codes, scale = layer.need("weight"), layer.need("weight_scale", "scale_weight")
            shape = matrix_shape(layer, codes)
            grid = Scheme("fp8", "e4m3", shape, block).grid
            if (scale.shape or (1, 1)) not in (grid, (*grid, 1)):
                raise layer.wrong_shape(scale, shape)
            return fp8_spec(layer, codes, layer.floats(scale), block, layer.input_scale())
        if layout == "nvfp4" and block in (PER_TENSOR, PER_CHANNEL):
            return usual_nvfp4(layer).spec(swizzled=True)
        if layout == "mxfp8" and block == PER_TENSOR:
            return usual_mxfp8(layer).spec(swizzled=True)
    raise layer.error(f"Its declaration is damaged: {shortened(str(layer.declaration))}.")


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["quantloader"] += len(layers)
    return ((layer, _spec(layer)) for layer in layers)
