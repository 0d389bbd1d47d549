"""What a dialect declares. The reader knows no producer's labels, keys or settings except through these records."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...ops.formats import FORMATS

if TYPE_CHECKING:
    from .stored import Specs, StoredFile, StoredLayer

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
