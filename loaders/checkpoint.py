"""A checkpoint as specs that load on demand. Nothing past these types knows who wrote the file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..ops.decode import decode
from ..ops.lora.forms import LowRank
from ..ops.packed import PackedWeight
from ..ops.scheme import Scheme
from .files.stamps import FileStamp


@dataclass(frozen=True)
class Notice:
    """A warning for the report, and what to do about it."""

    message: str
    remedy: str = ""


@dataclass(frozen=True)
class PartialNotice(Notice):
    """The file may lack some of a model. A caller that checks every key against its own model can drop it."""


@dataclass(frozen=True)
class LayerSpec:
    """A quantized 2-D `<name>.weight`. `load` checks the scales' values and translates to the canonical layout."""

    scheme: Scheme
    nbytes: int
    load: Callable[[], PackedWeight]


@dataclass(frozen=True)
class KitchenLayerSpec:
    """A layer in one of ComfyUI's own formats that this pack has no kernel for. It keeps the host's layout."""

    format: str
    shape: tuple[int, ...]
    nbytes: int
    declaration: dict[str, Any]  # Its `comfy_quant` JSON.
    stored: Callable[[], dict[str, torch.Tensor]]  # Its tensors as ComfyUI expects them, by suffix: "weight", ...
    load: Callable[[torch.dtype], torch.Tensor]  # As a QuantizedTensor in kitchen's own layout.

    def is_exact(self, matmul: str) -> bool:
        """Whether its activations stay unquantized under this option."""
        return matmul == "exact" or (matmul == "auto" and bool(self.declaration.get("full_precision_matrix_mult")))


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


@dataclass(frozen=True)
class LowRankSpec:
    """The part of a layer's weight that SVDQuant keeps out of the codes. It is no option: without it, all is noise.

    `load` gives the float32 factors, as `Corrections` has them.
    """

    rank: int
    nbytes: int
    load: Callable[[], LowRank]
    stored: dict[str, TensorSpec] = field(default_factory=dict)  # The file's own factors, by suffix.


@dataclass
class Checkpoint:
    """What a file holds, not loaded yet. Each of its tensors is a marker, or belongs to exactly one entry below."""

    path: Path
    file_bytes: int
    metadata: dict[str, str]
    producer: str  # For people: "NVIDIA ModelOpt", "unquantized".
    layers: dict[str, LayerSpec]  # By layer name: the file's own key, without ".weight".
    kitchen_layers: dict[str, KitchenLayerSpec]  # Likewise.
    tensors: dict[str, TensorSpec]  # By whole key.
    evidence: list[str] = field(default_factory=list)  # Why it is read this way, one sentence each.
    warnings: list[Notice] = field(default_factory=list)
    low_rank: dict[str, LowRankSpec] = field(default_factory=dict)  # By the name of the layer that each belongs to.
    load_warnings: list[Notice] = field(default_factory=list)  # It fills as tensors load, so pass it on uncopied.
    quantized_on_load: bool = False  # Some layer gets other codes than the file has.
    stamps: tuple[FileStamp, ...] = ()  # For `check_unchanged`. They keep no file open.
    stored_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # The file's own names for a renamed layer.


def float_values(spec: LayerSpec | KitchenLayerSpec | TensorSpec) -> torch.Tensor:
    """Loads a spec's values: float32 for a quantized layer, and any other tensor in its own dtype."""
    if isinstance(spec, LayerSpec):
        return decode(spec.load(), torch.float32)
    if isinstance(spec, KitchenLayerSpec):
        return spec.load(torch.float32).dequantize()
    return spec.load()
