"""Fits a file's quantized weights to the wrapper's model, and puts our layers in place of its own."""

from __future__ import annotations

import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...loaders.checkpoint import Checkpoint, Notice
from ...loaders.errors import shortened
from ...ops.packed import crop_padding
from ...ops.tensor.layout import is_packed, unwrap, wrap
from .internals import model as internals
from .internals.model import StateDict
from .linear import WanLinear

_LOW_RANK_PARTS = ("low_rank_down", "low_rank_up")


def low_rank_tensors(checkpoint: Checkpoint) -> StateDict:
    """To go through the wrapper's loader beside their layers, so that it renames them alike."""
    tensors = {}
    for name, term in checkpoint.low_rank.items():
        for part, tensor in zip(_LOW_RANK_PARTS, term.load(), strict=True):
            tensors[f"{name}.{part}"] = tensor
    return tensors


def _cropped(weight: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Without its padding. Any other difference stays: the wrapper too takes a weight's shape over the model's."""
    if not is_packed(weight) or len(shape) != 2 or weight.shape == shape:
        return weight
    packed = crop_padding(unwrap(weight), (shape[0], shape[1]))
    return weight if packed is None else wrap(packed, weight.dtype)


def crop_sizing_weights(tensors: StateDict) -> None:
    for key, other in internals.SIZING_WEIGHTS.items():
        if key in tensors and other in tensors:
            tensors[key] = _cropped(tensors[key], (tensors[key].shape[0], tensors[other].shape[0]))


def _layer_for(name: str, has_bias: bool, tensors: StateDict, step: torch.Tensor) -> WanLinear:
    """Takes the layer's smoothing and its low-rank term out of `tensors`."""
    smoothing = tensors.pop(f"{name}.pre_quant_scale", None)
    layer = WanLinear(
        tensors[f"{name}.weight"], has_bias, None if smoothing is None else smoothing.to(step.device), step
    )
    down, up = (tensors.pop(f"{name}.{part}", None) for part in _LOW_RANK_PARTS)
    if down is not None and up is not None:
        layer.keep_low_rank(down.cpu(), up.cpu())  # Each run takes a copy to the card, with the LoRAs.
    return layer


def install_layers(transformer: torch.nn.Module, tensors: StateDict, step: torch.Tensor) -> list[Notice]:
    """Leaves in `tensors` what the wrapper is to load. `step` is on the card, and is shared by all layers."""
    internals.correct_widths(transformer)
    unpacked = []
    for name, module in list(transformer.named_modules()):
        key = f"{name}.weight"
        if key not in tensors or getattr(module, "weight", None) is None:
            continue
        weight = tensors[key] = _cropped(tensors[key], internals.weight_shape(module))
        if internals.is_plain_linear(module):
            parent, _, child = name.rpartition(".")
            setattr(transformer.get_submodule(parent), child, _layer_for(name, module.bias is not None, tensors, step))
        elif isinstance(weight, QuantizedTensor):
            # Such a module multiplies by its weight itself, so all has to be in that, LoRAs included.
            tensors[key] = _layer_for(name, False, tensors, step).values(weight, torch.float32)
            unpacked.append(name)
    if not unpacked:
        return []
    message = (
        f"The wrapper does not run {len(unpacked)} of the quantized weights as linear layers, so they were "
        f"unpacked: {shortened(', '.join(unpacked))}."
    )
    return [Notice(message, "The result is the same; they only take more memory.")]
