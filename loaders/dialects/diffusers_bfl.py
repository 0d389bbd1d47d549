"""The layout of diffusers' `BFLQuantizationConfig`, as `convert --for-diffusers` writes it.

FP8 is e4m3 codes with a float32 `weight_scale` of [N]. NVFP4 is ModelOpt's: the even column in the low nibble, and
block scales in row order. Diffusers takes any further tensor for a sign of other names, so the header declares it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

from ...ops.formats import NVFP4, PER_CHANNEL
from ..errors import CheckpointError
from ..files.config import LAYER_TABLE_KEY
from ..files.header import ASK_AUTHOR
from ..stored.grouped import usual_grouped
from ..stored.layer import Dialect, Specs, StoredFile, StoredLayer
from ..stored.specs import matrix_shape, scaled_spec

METHOD, VERSION = "quantloader_for_diffusers", 1


def declare(full_precision: Iterable[str]) -> dict[str, str]:
    """The header's entry. Stock ComfyUI would drop these scales, and fails on this for lack of a table of layers."""
    config = {"quant_method": METHOD, "version": VERSION, "full_precision": sorted(full_precision)}
    return {LAYER_TABLE_KEY: json.dumps(config)}


def claims(layer: StoredLayer) -> bool:
    has_scale = "weight" in layer.parts and "weight_scale" in layer.parts
    return has_scale and not layer.format and layer.source.sidecar.method == METHOD


def _full_precision_layers(source: StoredFile) -> set[str]:
    path, version, names = source.files.path, source.sidecar.heed("version"), source.sidecar.heed("full_precision")
    if type(version) is int and version > VERSION:
        cause = f"A newer quantloader wrote it (format version {version}; this one reads {VERSION})."
        raise CheckpointError(path, cause, "Please update the pack.")
    if version != VERSION or not isinstance(names, list):
        raise CheckpointError(path, f"The header's {LAYER_TABLE_KEY} is damaged.", ASK_AUTHOR)
    return set(map(str, names))


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["quantloader"] += len(layers)
    source.evidence.append("Its header says that it was written for diffusers.")
    full_precision = _full_precision_layers(source)
    for layer in layers:
        if layer.name in full_precision:
            layer.declaration = {"full_precision_matrix_mult": True}
        if "weight_scale_2" in layer.parts:
            yield layer, usual_grouped(layer, NVFP4).spec(swizzled=False, low_first=True)
            continue
        codes, scale = layer.need("weight"), layer.need("weight_scale")
        shape = matrix_shape(layer, codes)
        if scale.shape != shape[:1]:
            raise layer.wrong_shape(scale, shape)
        yield layer, scaled_spec(layer, codes, layer.floats(scale), PER_CHANNEL, layer.input_scale())


DIALECT = Dialect(claims, read, methods=(METHOD,))
