"""A layer's tensors as the file stores them, the file around them, and the record of a dialect that reads them.

The reader knows no producer's labels, keys or settings except through `Dialect` records.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...ops.decode import code_table
from ...ops.formats import FORMATS, FP8_DTYPES
from ...ops.scheme import ACTIVATION_MODES
from ..checkpoint import KitchenLayerSpec, LayerSpec, Notice, TensorSpec
from ..errors import CheckpointError, shortened
from ..files.config import Sidecar
from ..files.header import ASK_AUTHOR, Entry, whole_numbers
from ..files.model_files import ModelFiles

CODES: dict[torch.dtype, str] = {dtype: name for name, dtype in FP8_DTYPES.items()}

_OTHER_MODEL = re.compile(r"(text_encoders|cond_stage_model|conditioner\.embedders)\.\w+|(vae|first_stage_model)\b")

Lazy = Callable[[], torch.Tensor]

# What a label can say that a layer holds, besides the name of a format.
INTEGER = "integer"
ANY_FORMAT = "any"


@dataclass(frozen=True)
class Dialect:
    """`read` gets all the layers that `claims` accepted, since tile size and scale order are decided for a file."""

    claims: Callable[[StoredLayer], bool]
    read: Callable[[list[StoredLayer], StoredFile], Specs]
    code_keys: tuple[str, ...] = ("weight",)  # What follows a layer's name in the key of its codes. It may hold dots.
    scale_keys: tuple[str, ...] = ()  # Likewise for the weight's scales. One that no dialect takes is refused.
    labels: Mapping[str, str] = field(default_factory=dict)  # Each `format` of a declaration, and what it holds.
    fields: tuple[str, ...] = ()  # A declaration's other fields, which it heeds or which change no value.
    methods: tuple[str, ...] = ()  # The `quant_method` of its config.
    settings: tuple[str, ...] = ()  # That config's settings that change no value. Any other is reported.
    header_keys: Callable[[dict[str, str]], set[str]] = lambda _: set()  # Its entries in a file's metadata.


class Vocabulary:
    """All that some dialect declares, and ComfyUI's label for each format."""

    def __init__(self, dialects: Sequence[Dialect]) -> None:
        self.code_keys = tuple(dict.fromkeys(key for each in dialects for key in each.code_keys))
        self.scale_keys = tuple(dict.fromkeys(key for each in dialects for key in each.scale_keys))
        self.labels = {label: format.name for format in FORMATS.values() for label in format.comfy_labels.values()}
        for dialect in dialects:
            self.labels.update(dialect.labels)
        self.fields = {name for each in dialects for name in each.fields}
        self.methods = {name for each in dialects for name in each.methods}
        self.settings = {name for each in dialects for name in each.settings}
        self._dotted = [key for key in (*self.code_keys, *self.scale_keys) if "." in key]

    def split(self, key: str) -> tuple[str, str]:
        """A tensor's layer name and suffix."""
        for suffix in self._dotted:
            if key == suffix or key.endswith(f".{suffix}"):
                return key.removesuffix(suffix).removesuffix("."), suffix
        name, _, suffix = key.rpartition(".")
        if not name and key != suffix:  # A leading dot must not make it the same as the key without one.
            return name, f".{key}"
        return name, suffix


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
    _derived: dict[Entry, Lazy] = field(default_factory=dict)

    @property
    def format(self) -> str:
        return self.declaration.get("format", "")

    @property
    def fields(self) -> dict[str, Any]:
        return flat_fields(self.declaration)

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
        if entry in self._derived:
            return self._derived[entry]()
        return self.source.files.tensor(entry)

    def derive(
        self,
        name: str,
        stored: Entry,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        change: Callable[[torch.Tensor], torch.Tensor],
    ) -> Entry:
        """An entry `<layer>.<name>` that loads as `change(stored)`, for a tensor that the file has in another form."""
        key, files = f"{self.name}.{name}".removeprefix("."), self.source.files
        entry = replace(stored, key=key, shape=shape, dtype=dtype, nbytes=math.prod(shape) * dtype.itemsize)
        self._derived[entry] = lambda: change(files.tensor(stored))
        return entry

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


def flat_fields(declaration: dict[str, Any]) -> dict[str, Any]:
    """A declaration's fields, with those that some writers nest under `params`."""
    nested = declaration.get("params")
    return (nested if isinstance(nested, dict) else {}) | declaration


def suffix(entry: Entry) -> str:
    return shortened(entry.key.rpartition(".")[2])
