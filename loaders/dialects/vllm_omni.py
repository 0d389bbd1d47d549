"""vLLM-Omni's SVDQuant: NVFP4 with the low nibble first, under Nunchaku's key names but in plain row order.

    y = (x / smooth_factor) @ (qweight * wscales.T).T * wtscale * wcscales + x @ proj_down @ proj_up.T

`qweight` is [N, K/2], `wscales` [K/16, N], `proj_down` [K, rank] and `proj_up` [N, rank]. Nunchaku's own tensors have
the same shapes and another order, so only the config tells the two apart.
"""

from __future__ import annotations

import torch

from ...ops.formats import NVFP4
from ..checkpoint import LayerSpec
from ..corrections import LOW_RANK_KEYS
from ..stored.grouped import Grouped
from ..stored.layer import Dialect, Lazy, Specs, StoredFile, StoredLayer
from ..stored.specs import matrix_shape, one

_METHOD = "svdquant"


def claims(layer: StoredLayer) -> bool:
    if "qweight" not in layer.parts or "wscales" not in layer.parts:
        return False
    source = layer.source
    if "smooth_factor_orig" in layer.parts or "nunchaku" in source.files.metadata.get("model_class", "").lower():
        return False
    config = source.sidecar.needed()
    return config is not None and config.method == _METHOD and config.fields.get("precision", "nvfp4") == "nvfp4"


def _take_scale(layer: StoredLayer, rows: int) -> tuple[Lazy, bool]:
    """wtscale * wcscales, and whether it differs between rows. Either may be left out."""
    whole, by_row = layer.take("wtscale"), layer.take("wcscales")
    load_whole = layer.scalar(whole) if whole else one
    if by_row is None:
        return load_whole, False
    if by_row.shape != (rows,):
        raise layer.wrong_shape(by_row, (rows,))
    factors = layer.floats(by_row)()
    if (factors == factors[0]).all():  # One scale keeps the layer in a form that ComfyUI reads too.
        return lambda: load_whole() * factors[0], False
    return lambda: load_whole() * factors, True


def _translate_factors(layer: StoredLayer, shape: tuple[int, int]) -> None:
    """To ModelOpt's tensors, whose smoothing multiplies, and whose low-rank term acts on the smoothed input."""
    smoothing, down, up = layer.need("smooth_factor"), layer.need("proj_down"), layer.need("proj_up")
    if smoothing.shape != shape[1:]:
        raise layer.wrong_shape(smoothing, shape)
    if len(down.shape) != 2 or down.shape[0] != shape[1] or not down.is_float:
        raise layer.wrong_shape(down, shape)
    divisors = layer.floats(smoothing)
    layer.parts["pre_quant_scale"] = layer.derive(
        "pre_quant_scale", smoothing, smoothing.shape, torch.float32, lambda values: 1 / values.float()
    )
    layer.parts[LOW_RANK_KEYS[0]] = layer.derive(
        "proj_down", down, down.shape[::-1], torch.float32, lambda values: (values.T * divisors()).contiguous()
    )
    layer.parts[LOW_RANK_KEYS[1]] = up


def _spec(layer: StoredLayer) -> LayerSpec:
    stored_codes, stored_scales = layer.need("qweight"), layer.need("wscales")
    if stored_codes.dtype not in (torch.int8, torch.uint8):
        raise layer.error(f"Its qweight has type {stored_codes.type_name}, where NVFP4 needs bytes.")
    shape = matrix_shape(layer, stored_codes)
    matrix_shape(layer, stored_scales)
    codes = layer.derive("qweight", stored_codes, shape, torch.uint8, lambda data: data.view(torch.uint8))
    scales = layer.derive(
        "wscales", stored_scales, stored_scales.shape[::-1], stored_scales.dtype, lambda grid: grid.T.contiguous()
    )
    scale, per_row = _take_scale(layer, shape[0])
    grouped = Grouped(layer, NVFP4, codes, scales, scale, per_row=per_row)
    _translate_factors(layer, grouped.shape)
    return grouped.spec(swizzled=False, low_first=True)


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["vLLM-Omni"] += len(layers)
    source.evidence.append("Its config names vLLM-Omni's SVDQuant, which has Nunchaku's keys in plain row order.")
    return ((layer, _spec(layer)) for layer in layers)


DIALECT = Dialect(claims, read, code_keys=("qweight",), methods=(_METHOD,), settings=("rank", "precision"))
