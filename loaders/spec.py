"""What a dialect makes of a file. Nothing past these types knows who wrote it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..ops.packed import PackedWeight
from ..ops.scheme import Scheme


@dataclass(frozen=True)
class Notice:
    message: str
    remedy: str = ""


@dataclass(frozen=True)
class LayerSpec:
    """A quantized 2-D `<name>.weight`. `load` checks the scales' values and translates to the canonical layout."""

    scheme: Scheme
    nbytes: int
    load: Callable[[], PackedWeight]


@dataclass(frozen=True)
class ForeignLayer:
    """A layer in one of ComfyUI's own formats that is not FP8 or NVFP4. It keeps the host's layout and kernel."""

    format: str
    shape: tuple[int, ...]
    nbytes: int
    declaration: dict[str, Any]  # Its `comfy_quant` JSON.
    stored: Callable[[], dict[str, torch.Tensor]]  # Its tensors as ComfyUI expects them, by suffix: "weight", ...
    load: Callable[[torch.dtype], torch.Tensor]  # As a QuantizedTensor in kitchen's own layout.


@dataclass(frozen=True)
class TensorSpec:
    """Any other tensor: a bias, a norm, a `pre_quant_scale`, an unquantized weight.

    FP8 that is not a 2-D weight, such as a convolution, is decoded with its scale. It is marked `decoded`, and
    loads as float32.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    load: Callable[[], torch.Tensor]
    decoded: bool = False


@dataclass
class Reading:
    """A checkpoint, understood. Each of its tensors is a marker, or belongs to exactly one entry below."""

    path: Path
    file_bytes: int
    metadata: dict[str, str]
    producer: str  # For people: "NVIDIA ModelOpt", "unquantized".
    layers: dict[str, LayerSpec]  # By layer name: the file's own key, without ".weight".
    foreign: dict[str, ForeignLayer]  # Likewise.
    tensors: dict[str, TensorSpec]  # By whole key.
    evidence: list[str] = field(default_factory=list)  # Why it is read this way, one sentence each.
    warnings: list[Notice] = field(default_factory=list)
