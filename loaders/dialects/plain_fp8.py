"""Weights that were cast to FP8 with no scale, and how to tell them from weights whose scale was lost."""

import re

from ..spec import Notice
from .canonical import fp8_spec
from .stored import CODES, Source, Specs, StoredLayer, some

_EMBEDDING = re.compile(r"(^|\.)(shared|wte|embed_tokens\w*|\w*embeddings?|relative_attention_bias)$")
_SAMPLE_BYTES = 1 << 14
_SAMPLES_WITHOUT_CAUSE = 4
# Trained matrices stay near or below 1. Codes that were stretched to fill FP8's range are far above.
_LARGEST_PLAIN_RMS = 3.0


def claims(layer: StoredLayer) -> bool:
    weight = layer.parts.get("weight")
    return weight is not None and weight.dtype in CODES and len(weight.shape) == 2 and weight.numel > 0


def _looks_scaled(layer: StoredLayer) -> bool:
    weight = layer.parts["weight"]
    middle = max(0, weight.nbytes - _SAMPLE_BYTES) // 2
    values = layer.source.checkpoint.sample(weight, _SAMPLE_BYTES, middle).view(weight.dtype).float()
    return bool(values.nan_to_num(0, 0, 0).square().mean().sqrt() > _LARGEST_PLAIN_RMS)


def read(layers: list[StoredLayer], source: Source) -> Specs:
    # Embeddings hold large values of their own, and ComfyUI lets a declared one go without a scale.
    matrices = [layer for layer in layers if not _EMBEDDING.search(layer.name)]
    for layer in matrices:
        if layer.format:
            layer.need("weight_scale")
        if source.has_scales and _looks_scaled(layer):
            raise layer.error("Its weight scale is missing: its FP8 values were stretched to fill the type's range.")
    names = [layer.name for layer in matrices]
    if source.has_scales and names:
        source.evidence.append(f"{some(names)}: FP8 with no scale, and a sample shows values of a weight's usual size.")
    elif names and all(map(_looks_scaled, matrices[:: -(-len(names) // _SAMPLES_WITHOUT_CAUSE)])):
        message = "The FP8 weights have no scales, yet their values are far larger than a trained model's."
        source.warnings.append(Notice(message, "If the output is noise, the scales were lost: get the original file."))
    source.producers["plain FP8"] += len(layers)
    for layer in layers:
        yield layer, fp8_spec(layer, layer.need("weight"), input_scale=layer.input_scale())
