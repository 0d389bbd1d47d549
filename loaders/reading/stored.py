"""What a dialect works on: a layer's tensors as the file stores them, and the file around it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...ops.decode import code_table
from ...ops.formats import FP8_DTYPES
from ...ops.scheme import ACTIVATION_MODES
from ..checkpoint import KitchenLayerSpec, LayerSpec, Notice, TensorSpec
from ..errors import CheckpointError, shortened
from ..evidence.config import Sidecar
from ..files.header import ASK_AUTHOR, Entry, whole_numbers
from ..files.model_files import ModelFiles
from .dialect import Vocabulary

CODES: dict[torch.dtype, str] = {dtype: name for name, dtype in FP8_DTYPES.items()}

_OTHER_MODEL = re.compile(r"(text_encoders|cond_stage_model|conditioner\.embedders)\.\w+|(vae|first_stage_model)\b")

Lazy = Callable[[], torch.Tensor]


@dataclass
class StoredFile:
    """The file, the user's choices, and what the dialects have to say about it."""

    files: ModelFiles
    sidecar: Sidecar
    vocabulary: Vocabulary
    dialect: str
    host_formats: Collection[str]
    producers: Counter[str] = field(default_factory=Counter)
    evidence: list[str] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    scaled_models: set[str] = field(default_factory=set)  # Each `StoredLayer.model` that has a scale or a marker.


@dataclass(eq=False)
class StoredLayer:
    """The tensors whose keys share `name`. A dialect takes those it uses out of `parts`."""

    source: StoredFile
    name: str
    parts: dict[str, Entry] = field(default_factory=dict)
    declaration: dict[str, Any] = field(default_factory=dict)
    declared_by: str = ""  # "comfy_quant", "header" or nothing.
    marker: Entry | None = None  # The `scaled_fp8` tensor of its prefix.

    @property
    def format(self) -> str:
        return self.declaration.get("format", "")

    @property
    def fields(self) -> dict[str, Any]:
        """Its declaration's fields, with those that some writers nest under `params`."""
        nested = self.declaration.get("params")
        return (nested if isinstance(nested, dict) else {}) | self.declaration

    @property
    def declared_kind(self) -> str:
        """What its label says that it holds: a format's name, `INTEGER` or `ANY_FORMAT`. Nothing for no known label."""
        return self.source.vocabulary.labels.get(self.format, "")

    @property
    def codes(self) -> Entry | None:
        """Its weight, under any dialect's key."""
        return self._first(self.source.vocabulary.code_keys)

    @property
    def scale(self) -> Entry | None:
        """A scale of its weight, under any dialect's key."""
        return self._first(self.source.vocabulary.scale_keys)

    def _first(self, suffixes: tuple[str, ...]) -> Entry | None:
        return next((self.parts[name] for name in suffixes if name in self.parts), None)

    @property
    def model(self) -> str:
        """Which of a full checkpoint's models it is in. The diffusion model, or the only one, has no name."""
        match = _OTHER_MODEL.match(self.name)
        return match[0] if match else ""

    @property
    def full_precision(self) -> bool:
        if self.declaration:
            return bool(self.declaration.get("full_precision_matrix_mult"))
        return self.marker is not None and self.marker.numel == 2

    @property
    def activations(self) -> str:
        """A field of this pack's own, which ComfyUI ignores in its formats."""
        mode = self.declaration.get("activations", "auto")
        if mode not in ACTIVATION_MODES:
            raise self.error(f"Its declared activations, {shortened(str(mode))}, are of no known kind.")
        return mode

    def error(self, cause: str, remedy: str = ASK_AUTHOR) -> CheckpointError:
        return CheckpointError(self.source.files.path, cause, remedy, self.name or "weight")

    def wrong_shape(self, scale: Entry, shape: tuple[int, ...], remedy: str = ASK_AUTHOR) -> CheckpointError:
        cause = f"Its {suffix(scale)} has shape {list(scale.shape)}, which does not fit a weight of {list(shape)}."
        return self.error(cause, remedy)

    def take(self, *suffixes: str) -> Entry | None:
        """The first of these that is there. A second one stays behind, and is refused as unused."""
        return next((self.parts.pop(name) for name in suffixes if name in self.parts), None)

    def need(self, *suffixes: str) -> Entry:
        entry = self.take(*suffixes)
        if entry is None:
            kind = f"{shortened(self.format)} " if self.format else ""
            raise self.error(f"This {kind}layer's {suffixes[0]} is missing.")
        return entry

    def sizes(self, name: str) -> tuple[int, int] | None:
        """A declared pair of sizes, such as `orig_shape`."""
        value = self.declaration.get(name)
        if value is None:
            return None
        if not whole_numbers(value) or len(value) != 2:
            raise self.error(f"Its declared {name}, {shortened(str(value))}, is not a pair of sizes.")
        return value[0], value[1]

    def tensor(self, entry: Entry) -> torch.Tensor:
        return self.source.files.tensor(entry)

    def finite(self, values: torch.Tensor, what: str) -> torch.Tensor:
        if not values.isfinite().all():
            raise self.error(f"Its {what} holds NaN or infinite values.")
        return values

    def floats(self, entry: Entry) -> Lazy:
        """A scale as float32, checked, in memory of its own."""
        if not entry.dtype.is_floating_point:
            raise self.error(f"Its {suffix(entry)} has type {entry.type_name}, where a scale needs a float type.")
        return lambda: self.finite(self.tensor(entry).to(torch.float32, copy=True), suffix(entry))

    def powers_of_two(self, entry: Entry) -> Lazy:
        """An e8m0 scale as float32."""
        table = code_table("e8m0", torch.device("cpu"))
        return lambda: self.finite(table[self.tensor(entry).long()], suffix(entry))

    def scalar(self, entry: Entry, *, inverted: bool = False) -> Lazy:
        if entry.numel != 1:
            raise self.error(f"Its {suffix(entry)} has shape {list(entry.shape)}, where one number is expected.")
        load = self.floats(entry)
        if inverted:
            return lambda: self.finite(1 / load().reshape(()), f"inverted {suffix(entry)}")
        return lambda: load().reshape(())

    def input_scale(self, *suffixes: str, inverted: bool = False) -> Lazy | None:
        entry = self.take(*(suffixes or ("input_scale", "scale_input")))
        if entry is None:
            return None
        load = self.scalar(entry)
        # Zero stands for "not calibrated", whichever way round it is stored.
        return (lambda: (1 / load()).nan_to_num(0, 0, 0)) if inverted else load


Specs = Iterator[tuple[StoredLayer, LayerSpec | KitchenLayerSpec | TensorSpec]]


def suffix(entry: Entry) -> str:
    return shortened(entry.key.rpartition(".")[2])
