"""Methods and settings that no dialect knows. They may change what the bytes mean, so each is reported."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ..checkpoint import Notice
from ..errors import CheckpointError, list_briefly, shortened
from ..files.config import MODELOPT, QuantizationConfig
from ..stored.layer import StoredFile, StoredLayer

_ROTATES = re.compile(r"hadamard|rotat|convrot|quarot|spinquant|transform(?!er)", re.IGNORECASE)
_REARRANGES = re.compile(r"permut|shuffl|interleav|reorder|transpos|swap", re.IGNORECASE)
_OFF = ("", "none", "false", "off")
_ONLY_FOR_GROUPS = ("swap_weight_nibbles", "scale_layout", "checkpoint_weight_scale_layout")
_COMMON_FIELDS = ("format", "full_precision_matrix_mult", "orig_shape", "activations", "params")
_IF_NOISE = "If the output is noise, update the pack or use another version of the model."


def _switched_on(settings: Iterable[tuple[str, Any]], known: set[str]) -> list[str]:
    names = (name for name, value in settings if value and name not in known and str(value)[:6].lower() not in _OFF)
    return list(dict.fromkeys(names))


def _report(names: list[str], place: str, source: StoredFile, layer: str | None = None) -> None:
    for name in names:
        # A size says how a rotation would be done, not that it was.
        if (_ROTATES.search(name) or _REARRANGES.search(name)) and not name.endswith("size"):
            how = "rotated" if _ROTATES.search(name) else "rearranged"
            cause = f"Its weights were {how} ({place} sets {shortened(name)}), and this pack cannot undo that."
            raise CheckpointError(source.files.path, cause, "Use a version that was quantized without it.", layer)
    if names:
        message = f"This pack does not know the setting {list_briefly(names)} in {place}, and reads the file without."
        source.warnings.append(Notice(message, _IF_NOISE))


def _unknown_method(config: QuantizationConfig, source: StoredFile) -> str:
    if config.method and config.method not in source.vocabulary.methods:
        return config.method
    algorithm = str(config.fields.get("quant_algo") or "").lower()
    return algorithm if config.producer == MODELOPT and algorithm not in source.vocabulary.labels else ""


def check_config(source: StoredFile, has_groups: bool) -> None:
    """Call it once the dialects have had their say."""
    config = source.sidecar.config
    if config is None:
        return
    known = {"quant_method", *source.vocabulary.settings, *source.sidecar.heeded}
    if not has_groups:
        known.update(_ONLY_FOR_GROUPS)
    _report(_switched_on(config.settings, known), config.place, source)
    if method := _unknown_method(config, source):
        message = (
            f'This pack does not know the method "{shortened(method)}" in {config.place}, and goes by the tensors.'
        )
        source.warnings.append(Notice(message, _IF_NOISE))


def check_declarations(source: StoredFile, layers: Iterable[StoredLayer], also_known: Iterable[str] = ()) -> None:
    known = {*_COMMON_FIELDS, *source.vocabulary.fields, *also_known}
    reported: set[str] = set()
    for layer in layers:
        names = [name for name in _switched_on(layer.fields.items(), known) if name not in reported]
        _report(names, "a layer's declaration", source, layer.name)
        reported.update(names)
