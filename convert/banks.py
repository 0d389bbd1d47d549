"""Banks of experts: a layer's weights stacked on a first axis, in the form that ComfyUI's `MoEExperts` reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from ..loaders.checkpoint import Checkpoint, KitchenLayerSpec, Notice, TensorSpec
from ..loaders.errors import list_briefly
from ..loaders.quantize.integer import ComputedLayer, format_name
from ..loaders.quantize.values import not_finite
from ..loaders.quantize_formats import AS_IS, EXPANDED, W4A8
from ..loaders.report import size_text
from ..loaders.save import layer_tensors
from ..ops.formats import NVFP4
from ..ops.packed import PackedWeight
from ..ops.quantize import NotFiniteError, quantize, scheme_for
from ..ops.tensor.layout import wrap


def _is_bank(key: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and "expert" in key and min(shape[1:]) >= NVFP4.group and shape[0] > 0


def bank_names(checkpoint: Checkpoint) -> list[str]:
    plain = [
        key.removesuffix(".weight")
        for key, spec in checkpoint.tensors.items()
        if key.endswith(".weight") and spec.dtype.is_floating_point and _is_bank(key, spec.shape)
    ]
    return sorted([*plain, *(name for name, layer in checkpoint.kitchen_layers.items() if len(layer.shape) == 3)])


def decode_bank(layer: KitchenLayerSpec) -> TensorSpec:
    def load() -> torch.Tensor:
        bank = layer.load(torch.bfloat16)
        return bank.dequantize() if hasattr(bank, "_qdata") else bank

    return TensorSpec(layer.shape, torch.bfloat16, 2 * math.prod(layer.shape), load)


@dataclass(frozen=True)
class _Bank:
    checkpoint: Checkpoint
    name: str
    source: TensorSpec
    format: str
    search: bool
    device: torch.device

    def _experts(self) -> Iterator[PackedWeight]:
        for expert in self.source.load():
            try:
                yield quantize(expert.to(self.device), self.format, search=self.search).to("cpu")
            except NotFiniteError:
                raise not_finite(self.checkpoint.path, self.name) from None

    def _stored(self) -> dict[str, torch.Tensor]:
        experts = [layer_tensors("", expert) for expert in self._experts()]
        return {key: torch.stack([expert[key] for expert in experts]) for key in experts[0] if key != "comfy_quant"}

    def _load(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.stack([wrap(expert, dtype).dequantize() for expert in self._experts()])

    def spec(self) -> ComputedLayer:
        count, rows, columns = shape = self.source.shape
        scheme = scheme_for(self.format, (rows, columns))
        label = scheme.format.comfy_labels[scheme.codes]
        declaration = {"format": label, "num_experts": count}
        layer = ComputedLayer(label, shape, count * scheme.nbytes, declaration, self._stored, self._load)
        largest = tuple(length + 128 for length in shape)  # Block scales are padded.
        return replace(layer, stored_shapes=dict.fromkeys(("weight", "weight_scale", "weight_scale_2"), largest))


def _bank_format(asked: str, shape: tuple[int, ...]) -> str:
    """ComfyUI runs a bank in these two formats, and records no padding for one."""
    is_aligned = all(length % NVFP4.group == 0 for length in shape[1:])
    return "nvfp4" if asked in ("nvfp4", W4A8) and is_aligned else "fp8-tensor"


def convert_banks(
    checkpoint: Checkpoint, format_of: Callable[[str], str], search: bool, device: torch.device
) -> Checkpoint:
    """The checkpoint with each bank in the nearest format to the one asked for it."""
    kitchen, tensors, warnings = dict(checkpoint.kitchen_layers), dict(checkpoint.tensors), list(checkpoint.warnings)
    for name in bank_names(checkpoint):
        asked, old = format_of(name), kitchen.get(name)
        is_as_asked = old is not None and asked != EXPANDED and format_name(old) == _bank_format(asked, old.shape)
        if asked == AS_IS or is_as_asked:
            continue
        if old is not None:
            tensors[f"{name}.weight"] = decode_bank(kitchen.pop(name))
        if asked != EXPANDED:
            source = tensors.pop(f"{name}.weight")
            kitchen[name] = _Bank(checkpoint, name, source, _bank_format(asked, source.shape), search, device).spec()

    # transformers stores a bank as a bare parameter, in an order of axes that differs from model to model.
    bare = [key for key, spec in tensors.items() if _is_bank(key, spec.shape) and not key.endswith(".weight")]
    if left := [key for key in bare if format_of(key) not in (AS_IS, EXPANDED)]:
        size = size_text(sum(tensors[key].nbytes for key in left))
        message = f"{list_briefly(left)}: these banks of experts stay unquantized, and take {size}."
        warnings.append(Notice(message, "Convert a version of the model that was made for ComfyUI."))
    return replace(checkpoint, kitchen_layers=kitchen, tensors=tensors, warnings=warnings)
