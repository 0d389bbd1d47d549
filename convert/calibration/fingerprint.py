"""Tells models of the same shapes apart, such as Wan 2.2's pair or a base and its finetune, by a few of their values.

A hash would not do: a calibration that was recorded on an FP8 file must still fit the 16-bit one. Quantizing leaves
biases and norms alone, but so do many finetunes. So some weights are sampled too, each with how it was stored.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...loaders.quantize.rules import chosen_layers
from ...ops.formats import FP8_DTYPES

# The first values of some vectors by their keys, and of some weights by "<key>.<storage>".
Fingerprint = Mapping[str, torch.Tensor]

FLOAT = "float"
# How far a stored weight may be from the true one: relative to itself, and to its row's RMS. The finest comes first.
_TOLERANCES = {FLOAT: (0.0, 0.0), "fp8": (0.07, 0.002), "int8": (0.0, 0.03), "narrow": (0.0, 0.3)}

_VECTORS, _VECTOR_VALUES = 64, 64
_WEIGHTS, _WEIGHT_VALUES = 16, 256
_SUFFIXES = (".bias", ".weight", ".scale")
_BFLOAT16_STEP = 2.0**-7
_LEAST_VECTOR_AGREEMENT, _LEAST_WEIGHT_AGREEMENT = 0.8, 0.95
_LEAST_COSINE = 0.5  # Between the weights of a model and its finetune.


class _Sample(NamedTuple):
    storage: str
    values: torch.Tensor


def _storage(weight: Any) -> str:
    codes = getattr(weight, "_qdata", weight)
    if codes.is_floating_point() and codes.itemsize > 1:
        return FLOAT
    if codes.nbytes < weight.numel():
        return "narrow"
    return "int8" if codes.dtype == torch.int8 else "fp8"


def _first_values(vector: torch.Tensor, count: int) -> torch.Tensor:
    return vector.detach()[:count].to("cpu", torch.float32, copy=True)


def _sample_weight(key: str, weight: Any) -> dict[str, torch.Tensor]:
    values = weight.dequantize() if hasattr(weight, "_qdata") else weight
    return {f"{key}.{_storage(weight)}": _first_values(values[0], _WEIGHT_VALUES)}


def fingerprint_of(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {key: tensor for key, tensor in tensors.items() if key.endswith(_SUFFIXES) and not tensor.is_meta}
    floats = {key: tensor for key, tensor in tensors.items() if tensor.is_floating_point()}
    vectors = sorted(key for key, tensor in floats.items() if tensor.dim() == 1)
    spaced = vectors[:: max(1, -(-len(vectors) // _VECTORS))]
    fingerprint = {key: _first_values(tensors[key], _VECTOR_VALUES) for key in spaced}

    weights = {key: tensor for key, tensor in floats.items() if key.endswith(".weight") and tensor.dim() == 2}
    layers = chosen_layers({key.removesuffix(".weight"): tuple(each.shape) for key, each in weights.items()}, ())
    # In a scrambled order, since even steps would meet the same kind of layer in every block.
    for name in sorted(layers, key=lambda name: zlib.crc32(name.encode()))[:_WEIGHTS]:
        fingerprint |= _sample_weight(f"{name}.weight", weights[f"{name}.weight"])
    return fingerprint


def _weights(fingerprint: Fingerprint) -> dict[str, _Sample]:
    parts = ((key.rpartition("."), values) for key, values in fingerprint.items())
    return {key: _Sample(storage, values) for (key, _, storage), values in parts if storage in _TOLERANCES}


def _vectors(fingerprint: Fingerprint) -> dict[str, torch.Tensor]:
    return {key: values for key, values in fingerprint.items() if key.endswith(_SUFFIXES)}


def sampled_keys(fingerprint: Fingerprint) -> list[str]:
    return [*_vectors(fingerprint), *_weights(fingerprint)]


def sample_like(fingerprint: Fingerprint, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The fingerprint of `tensors`, taken at the keys of another."""
    own = {
        key: _first_values(tensors[key].flatten(), _VECTOR_VALUES) for key in _vectors(fingerprint) if key in tensors
    }
    for key in _weights(fingerprint):
        if key in tensors and tensors[key].dim() == 2:
            own |= _sample_weight(key, tensors[key])
    return own


def merge_fingerprints(one: Fingerprint, other: Fingerprint) -> dict[str, torch.Tensor]:
    """Of two fingerprints of the same model, with each weight from the one that stored it more finely."""
    weights, order = _weights(one), list(_TOLERANCES)
    for key, sample in _weights(other).items():
        if key not in weights or order.index(sample.storage) < order.index(weights[key].storage):
            weights[key] = sample
    return (_vectors(one) or _vectors(other)) | {f"{key}.{each.storage}": each.values for key, each in weights.items()}


def _equal_but_for_dtype(ours: torch.Tensor, theirs: torch.Tensor, atol: float) -> torch.Tensor:
    agree = torch.isclose(ours, theirs, rtol=_BFLOAT16_STEP, atol=atol)
    for dtype in FP8_DTYPES.values():  # Some files and loaders cast every tensor.
        agree |= (ours.to(dtype).float() == theirs) | (theirs.to(dtype).float() == ours)
    return agree


def _unit_rms(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(values, dim=0) * len(values) ** 0.5


def _weights_agree(one: _Sample, other: _Sample) -> bool:
    agree = _equal_but_for_dtype(one.values, other.values, atol=2.0**-24)  # The least that float16 holds.
    if (one.storage, other.storage) != (FLOAT, FLOAT):
        ours, theirs = _unit_rms(one.values), _unit_rms(other.values)  # A host may hold the scale apart from the codes.
        if one.storage == other.storage:  # Rounding would hide a finetune, so only the same codes count.
            relative = absolute = _BFLOAT16_STEP
        else:
            relative, absolute = map(sum, zip(_TOLERANCES[one.storage], _TOLERANCES[other.storage], strict=True))
        agree |= torch.isclose(ours, theirs, rtol=relative, atol=absolute)
    return agree.float().mean().item() >= _LEAST_WEIGHT_AGREEMENT


def _shared_weights(one: Fingerprint, other: Fingerprint) -> list[tuple[_Sample, _Sample]]:
    ours, theirs = _weights(one), _weights(other)
    pairs = [(sample, theirs[key]) for key, sample in ours.items() if key in theirs]
    return [(a, b) for a, b in pairs if a.values.shape == b.values.shape]


def _shared_vectors(one: Fingerprint, other: Fingerprint) -> list[str]:
    return [key for key in _vectors(one) if key in other and one[key].shape == other[key].shape]


def are_different_models(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether values that no quantizer has touched differ. False where there is nothing to compare."""
    if keys := _shared_vectors(one, other):
        ours, theirs = (torch.cat([values[key] for key in keys]) for values in (one, other))
        agree = _equal_but_for_dtype(ours, theirs, atol=torch.finfo(torch.float16).tiny)
        if agree.float().mean().item() < _LEAST_VECTOR_AGREEMENT:
            return True
    return not all(_weights_agree(a, b) for a, b in _shared_weights(one, other) if a.storage == b.storage == FLOAT)


def are_same_model(recorded: Fingerprint, own: Fingerprint) -> bool:
    """Whether most of the recorded vectors are there and agree, and each weight does as far as its storage can."""
    vectors = _vectors(recorded)
    if vectors and 2 * len(_shared_vectors(recorded, own)) <= len(vectors):
        return False
    weights_agree = all(_weights_agree(*pair) for pair in _shared_weights(recorded, own))
    return weights_agree and not are_different_models(recorded, own)


def are_unrelated(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether the weights are too far apart for one model to be a finetune of the other."""
    pairs = [(a.values, b.values) for a, b in _shared_weights(one, other) if a.values.any() and b.values.any()]
    cosines = [torch.cosine_similarity(ours, theirs, dim=0).item() for ours, theirs in pairs]
    return bool(cosines) and sum(cosines) / len(cosines) < _LEAST_COSINE
