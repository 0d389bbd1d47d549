"""ai-toolkit's `convrot8`: INT8 with ConvRot in `cr8_qdata`, and a float32 scale for each row, as bytes.

Only the header gives the size of each layer's rotation.
"""

from __future__ import annotations

from typing import Any

import torch

from ..checkpoint import KitchenLayerSpec
from ..errors import CheckpointError
from ..files.header import ASK_AUTHOR, parse_json
from ..stored.int8 import int8_spec
from ..stored.layer import Dialect, Specs, StoredFile, StoredLayer

_CODES, _SCALES, _HEADER_KEY = "cr8_qdata", "cr8_scales", "aitk_quantization"


def claims(layer: StoredLayer) -> bool:
    return _CODES in layer.parts


def _modules(source: StoredFile) -> dict[str, Any]:
    """The header's entry for each layer."""
    path, text = source.files.path, source.files.metadata.get(_HEADER_KEY, "{}")
    table = parse_json(text, path, f"The header's {_HEADER_KEY}")
    modules = table.get("modules", {}) if isinstance(table, dict) else None
    if not isinstance(modules, dict):
        raise CheckpointError(path, f"The header's {_HEADER_KEY} has no table of modules.", ASK_AUTHOR)
    return modules


def _rotation(layer: StoredLayer, modules: dict[str, Any]) -> Any:
    name = layer.name
    while name and name not in modules:  # A tool may have put a prefix before the keys.
        name = name.partition(".")[2]
    try:
        return modules[name]["attrs"]["cr8_rot_size"]
    except (KeyError, TypeError):
        cause = f"It is rotated INT8 from ai-toolkit, and the header's {_HEADER_KEY} does not give its rotation."
        raise layer.error(cause, "Use the file as ai-toolkit saved it.") from None


def _spec(layer: StoredLayer, rotation: Any) -> KitchenLayerSpec:
    codes, stored = layer.need(_CODES), layer.need(_SCALES)
    if stored.dtype != torch.uint8 or not stored.nbytes or stored.nbytes % 4:
        raise layer.wrong_shape(stored, codes.shape)
    # A mapped tensor of bytes may start anywhere, where floats may not.
    scale = layer.derive(
        _SCALES, stored, (stored.nbytes // 4,), torch.float32, lambda data: data.flatten().clone().view(torch.float32)
    )
    return int8_spec(layer, codes, scale, rotation)


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    source.producers["ai-toolkit"] += len(layers)
    source.evidence.append(f"{_CODES} is ai-toolkit's INT8, and the header gives each layer's rotation.")
    modules = _modules(source)
    return ((layer, _spec(layer, _rotation(layer, modules))) for layer in layers)


DIALECT = Dialect(claims, read, code_keys=(_CODES,), scale_keys=(_SCALES,), header_keys=lambda _: {_HEADER_KEY})
