"""NVFP4 from LightX2V: low nibble first, swizzled scales, and global scales that divide.

Calibration replaces `weight_global_scale` by `alpha`, which is 1 / (weight_global_scale * input_global_scale).
"""

import torch

from ...ops.formats import NVFP4
from ..evidence.scale_order import order_of, tested_order
from ..stored.grouped import Grouped
from ..stored.layer import Dialect, Lazy, Specs, StoredFile, StoredLayer


def claims(layer: StoredLayer) -> bool:
    weight = layer.parts.get("weight")
    if weight is None or weight.dtype != torch.uint8 or "weight_scale_2" in layer.parts:
        return False
    return any(name in layer.parts for name in ("weight_global_scale", "input_global_scale", "alpha"))


def _weight_scale(layer: StoredLayer) -> Lazy:
    if divisor := layer.take("weight_global_scale"):
        layer.take("alpha")  # It follows from the two global scales.
        return layer.scalar(divisor, inverted=True)
    alpha = layer.scalar(layer.need("alpha"))
    if "input_global_scale" not in layer.parts:
        raise layer.error("This layer's input_global_scale is missing, and its alpha means nothing without it.")
    factor = layer.scalar(layer.parts["input_global_scale"])
    return lambda: layer.finite(alpha() * factor(), "alpha times input_global_scale")


def _input_scale(layer: StoredLayer) -> Lazy | None:
    largest = layer.input_scale("input_absmax")
    given = layer.input_scale("input_global_scale", inverted=True)
    return given if given or not largest else lambda: largest() / NVFP4.largest_value


def _grouped(layer: StoredLayer) -> Grouped:
    codes, scales = layer.need("weight"), layer.need("weight_scale")
    return Grouped(layer, NVFP4, codes, scales, _weight_scale(layer), _input_scale(layer))


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    items = [_grouped(layer) for layer in layers]
    source.producers["LightX2V"] += len(layers)
    source.evidence.append("A global scale or alpha beside weight is LightX2V's NVFP4, with the low nibble first.")
    swizzled = tested_order(items, source, True, "its key names")
    for item in items:
        yield item.layer, item.spec(swizzled=order_of(item, swizzled), low_first=True)


DIALECT = Dialect(claims, read, scale_keys=("weight_scale", "weight_global_scale"))
