"""This pack's own declaration, which `save.py` writes for layers that ComfyUI's formats cannot hold."""

import torch

from ...ops.formats import FORMATS, INT8, PER_CHANNEL, PER_TENSOR, Format
from ...ops.packed import PackedWeight
from ...ops.scheme import Scheme
from ..checkpoint import LayerSpec
from ..errors import shortened
from ..evidence.scale_order import require_swizzled
from ..save import OWN_FORMAT, OWN_FORMAT_VERSION
from ..stored.grouped import usual_grouped
from ..stored.layer import ANY_FORMAT, Dialect, Specs, StoredFile, StoredLayer
from ..stored.specs import matrix_shape, one, scaled_spec


def claims(layer: StoredLayer) -> bool:
    return layer.format == OWN_FORMAT


def _declared(layer: StoredLayer) -> tuple[Format, tuple[int, int]]:
    version = layer.declaration.get("version")
    if type(version) is int and version > OWN_FORMAT_VERSION:
        cause = f"A newer quantloader wrote it (format version {version}; this one reads {OWN_FORMAT_VERSION})."
        raise layer.error(cause, "Please update the pack.")
    format, block = FORMATS.get(str(layer.declaration.get("layout"))), layer.sizes("block")
    if version == OWN_FORMAT_VERSION and format is not None and block is not None:
        grouped_blocks = (PER_TENSOR, PER_CHANNEL) if format.stores_float_scale else (PER_TENSOR,)
        if not format.is_grouped or block in grouped_blocks:
            return format, block
    raise layer.error(f"Its declaration is damaged: {shortened(str(layer.declaration))}.")


def _scaled(layer: StoredLayer, format: Format, block: tuple[int, int]) -> LayerSpec:
    # The converter's fp8-block files keep Musubi's key and its trailing axis.
    codes, scale = layer.need("weight"), layer.need("weight_scale", "scale_weight")
    shape = matrix_shape(layer, codes)
    if (format is INT8) != (codes.dtype == torch.int8):
        raise layer.error(f"Its weight has type {codes.type_name}, which is not {format.name}.")
    grid = Scheme(format.name, format.codes, shape, block).grid
    if (scale.shape or (1, 1)) not in (grid, (*grid, 1)):
        raise layer.wrong_shape(scale, shape)
    return scaled_spec(layer, codes, layer.floats(scale), block, layer.input_scale())


def _gguf(layer: StoredLayer, format: Format) -> LayerSpec:
    """The blocks of a layer that came from a GGUF file."""
    codes = layer.need("weight")
    stored = matrix_shape(layer, codes)
    scheme = Scheme(format.name, format.codes, format.value_shape(stored), full_precision=layer.full_precision)
    if codes.dtype != torch.uint8 or format.code_shape(scheme.shape) != stored:
        raise layer.error(f"Its weight, {codes.type_name} {list(stored)}, is not rows of whole {format.name} blocks.")
    return LayerSpec(scheme, scheme.nbytes, lambda: PackedWeight(scheme, layer.tensor(codes), one().reshape(1, 1)))


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["quantloader"] += len(layers)
    grouped = []
    for layer in layers:
        format, block = _declared(layer)
        if format.gguf:
            yield layer, _gguf(layer, format)
        elif format.is_grouped:
            grouped.append(usual_grouped(layer, format))
            yield layer, grouped[-1].spec(swizzled=True)
        else:
            yield layer, _scaled(layer, format, block)
    require_swizzled(grouped, source, "this pack's declaration")


DIALECT = Dialect(
    claims, read, labels={OWN_FORMAT: ANY_FORMAT}, fields=("version", "layout", "block"), methods=(OWN_FORMAT,)
)
