"""Weights that were cast to FP8 with no scale, and how to tell them from weights whose scale was lost."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from ..checkpoint import LayerSpec, Notice, TensorSpec
from ..errors import list_briefly
from ..files.header import Entry
from ..stored.layer import CODES, Dialect, Specs, StoredFile, StoredLayer
from ..stored.specs import decoded_spec, scaled_spec

_EMBEDDING = re.compile(r"(^|\.)(shared|wte|embed_tokens\w*|\w*embeddings?|relative_attention_bias)$")
_SAMPLE_BYTES = 1 << 14
_SAMPLES_WITHOUT_CAUSE, _SAMPLES_FOR_PROOF = 4, 3
_BYTES_AT_ONCE = 1 << 22
# Root mean squares. Trained matrices stay far below 1, except T5's, and its embeddings reach 25. Codes that were
# stretched to fill FP8's range are mostly above 16, unless one outlier set their scale.
_DOUBTFUL, _STRETCHED, _STRETCHED_EMBEDDING = 3.0, 16.0, 32.0
_MISSING = "Its weight is FP8 that needs a scale, and the scale is missing."
_LOST = "If the output is noise, the scales were lost: get the original file."

_Loaded = TypeVar("_Loaded")


def claims(layer: StoredLayer) -> bool:
    weight = layer.parts.get("weight")
    return weight is not None and weight.is_fp8 and len(weight.shape) >= 2 and weight.numel > 0


def _typical_size(layer: StoredLayer) -> float:
    weight = layer.parts["weight"]
    middle = max(0, weight.nbytes - _SAMPLE_BYTES) // 2
    values = layer.source.files.sample(weight, _SAMPLE_BYTES, middle).view(weight.dtype).float()
    return float(values.nan_to_num(0, 0, 0).square().mean().sqrt())


def _reaches(layer: StoredLayer, weight: Entry, share: float) -> bool:
    """Whether any code is as large as this share of the type's range."""
    least = torch.tensor(torch.finfo(weight.dtype).max * share, device="cpu").to(weight.dtype).view(torch.uint8)
    return any(
        (layer.source.files.sample(weight, _BYTES_AT_ONCE, skip) & 0x7F).max() >= least
        for skip in range(0, weight.nbytes, _BYTES_AT_ONCE)
    )


def _is_stretched(layer: StoredLayer) -> bool:
    size = _typical_size(layer)
    # A scale that was rounded to a power of two leaves the top code anywhere in the upper half of the range.
    return size > _STRETCHED or (size > _DOUBTFUL and _reaches(layer, layer.parts["weight"], 0.5))


def _spec(layer: StoredLayer, suspect: bool) -> LayerSpec | TensorSpec:
    weight = layer.need("weight")

    def checked(load: Callable[[], _Loaded]) -> _Loaded:
        # A sample misses an outlier, and reading the whole weight any sooner would make `inspect` slow.
        if suspect and _reaches(layer, weight, 1.0):
            raise layer.error(_MISSING)
        return load()

    if len(weight.shape) != 2 or weight.dtype not in CODES:
        return decoded_spec(weight, lambda: checked(lambda: layer.tensor(weight).float()))
    spec = scaled_spec(layer, weight, input_scale=layer.input_scale())
    return replace(spec, load=lambda: checked(spec.load))


def _check_large_embedding(layer: StoredLayer) -> None:
    if _reaches(layer, layer.parts["weight"], 1.0):
        raise layer.error(_MISSING)
    message = f"{list_briefly([layer.name])}: FP8 with large values and, unlike others, no scale."
    layer.source.warnings.append(Notice(message, _LOST))


def _check_unscaled(samples: list[StoredLayer], source: StoredFile) -> None:
    """For a model with no scale at all. If layer after layer fills FP8's range, a scale made it so."""
    if not samples or not all(map(_is_stretched, samples)):
        return
    if len(samples) >= _SAMPLES_FOR_PROOF:
        raise samples[0].error(_MISSING, "Get the original file: this one has lost all its scales.")
    source.warnings.append(Notice("Its FP8 weights have no scales, yet are far larger than a trained model's.", _LOST))


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    suspects, rest = {}, []
    for layer in layers:
        beside_scaled = layer.model in source.scaled_models
        if _EMBEDDING.search(layer.name):
            # These hold large values of their own, and ComfyUI lets a declared one go without a scale.
            if beside_scaled and _typical_size(layer) > _STRETCHED_EMBEDDING:
                _check_large_embedding(layer)
        elif layer.format or (beside_scaled and _is_stretched(layer)):
            raise layer.error(_MISSING)
        elif beside_scaled:
            suspects[layer] = layer.name
        else:
            rest.append(layer)
    if suspects:
        names = list_briefly(list(suspects.values()))
        source.evidence.append(f"{names}: FP8 with no scale, and a sample shows values of a weight's usual size.")
    _check_unscaled(rest[:: -(-len(rest) // _SAMPLES_WITHOUT_CAUSE) or 1], source)
    source.producers["plain FP8"] += len(layers)
    return ((layer, _spec(layer, layer in suspects)) for layer in layers)


DIALECT = Dialect(claims, read)
