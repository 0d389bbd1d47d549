"""Weights that were cast to FP8 with no scale, and how to tell them from weights whose scale was lost."""

import re

from ..spec import Notice
from .canonical import fp8_spec
from .stored import CODES, Source, Specs, StoredLayer, some

_EMBEDDING = re.compile(r"(^|\.)(shared|wte|embed_tokens\w*|\w*embeddings?|relative_attention_bias)$")
_SAMPLE_BYTES = 1 << 14
_SAMPLES_WITHOUT_CAUSE = 4
# Root mean squares. Trained matrices stay far below 1, except T5's, which reach 2. Codes that were stretched to fill
# FP8's range are nearly always above 7.
_DOUBTFUL, _STRETCHED = 1.25, 3.0
_LOST = "If the output is noise, the scales were lost: get the original file."


def claims(layer: StoredLayer) -> bool:
    weight = layer.parts.get("weight")
    return weight is not None and weight.dtype in CODES and len(weight.shape) == 2 and weight.numel > 0


def _typical_size(layer: StoredLayer) -> float:
    weight = layer.parts["weight"]
    middle = max(0, weight.nbytes - _SAMPLE_BYTES) // 2
    values = layer.source.checkpoint.sample(weight, _SAMPLE_BYTES, middle).view(weight.dtype).float()
    return float(values.nan_to_num(0, 0, 0).square().mean().sqrt())


def _check_beside_scaled(layers: list[StoredLayer], source: Source) -> None:
    sizes = {layer: _typical_size(layer) for layer in layers}
    for layer, size in sizes.items():
        if size > _STRETCHED:
            raise layer.error("Its weight scale is missing: its FP8 values were stretched to fill the type's range.")
    if doubtful := [layer.name for layer, size in sizes.items() if size > _DOUBTFUL]:
        source.warnings.append(
            Notice(f"{some(doubtful)}: FP8 with large values and, unlike other layers, no scale.", _LOST)
        )
    else:
        names = some([layer.name for layer in layers])
        source.evidence.append(f"{names}: FP8 with no scale, and a sample shows values of a weight's usual size.")


def read(layers: list[StoredLayer], source: Source) -> Specs:
    # Embeddings hold large values of their own, and ComfyUI lets a declared one go without a scale.
    matrices = [layer for layer in layers if not _EMBEDDING.search(layer.name)]
    for layer in matrices:
        if layer.format:
            layer.need("weight_scale")
    if beside_scaled := [layer for layer in matrices if layer.model in source.scaled_models]:
        _check_beside_scaled(beside_scaled, source)
    if rest := [layer for layer in matrices if layer.model not in source.scaled_models]:
        samples = rest[:: -(-len(rest) // _SAMPLES_WITHOUT_CAUSE)]
        if all(_typical_size(layer) > _STRETCHED for layer in samples):
            source.warnings.append(
                Notice("Its FP8 weights have no scales, yet are far larger than a trained model's.", _LOST)
            )
    source.producers["plain FP8"] += len(layers)
    for layer in layers:
        yield layer, fp8_spec(layer, layer.need("weight"), input_scale=layer.input_scale())
