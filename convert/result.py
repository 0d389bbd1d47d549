"""What a conversion did, or in a dry run would do."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from ..loaders.errors import printable, shortened
from ..loaders.provenance import Provenance
from ..loaders.report import size_text
from ..loaders.spec import Notice

RESULT_VERSION = 1
HIGH_PRECISION = "high precision"

_MOST_KEYS_SHOWN = 20


@dataclass(frozen=True)
class ConversionResult:
    path: str
    file_bytes: int  # In a dry run, the most that the file would take.
    source_bytes: int
    layers: dict[str, str]  # The format of each quantized layer.
    high_precision: list[str]  # The other linear layers.
    merged_tensors: int
    stock_reads_it: bool  # True only where that is known.
    warnings: list[Notice]
    bytes_by_format: dict[str, int] = field(default_factory=dict)  # "high precision" has every unquantized tensor.
    unmatched_keys: dict[str, list[str]] = field(default_factory=dict)  # By the name of each LoRA that has any.
    provenance: Provenance | None = None
    dry_run: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {"version": RESULT_VERSION, **asdict(self), "provenance": self.provenance and self.provenance.to_dict()}

    def _size_lines(self) -> list[str]:
        counts = Counter(self.layers.values()) | Counter({HIGH_PRECISION: len(self.high_precision)})
        lines = []
        for format, nbytes in self.bytes_by_format.items():
            layers = f"{counts[format]} layer{'s' * (counts[format] != 1)}"
            others = " and all other tensors" if format == HIGH_PRECISION else ""
            lines.append(f"{format}: {layers}{others}, {size_text(nbytes)}")
        return lines

    def _lora_lines(self) -> list[str]:
        lines = []
        if self.merged_tensors:
            lines.append(f"LoRAs {'would be' if self.dry_run else 'were'} merged into {self.merged_tensors} tensors.")
        for lora, keys in self.unmatched_keys.items():
            lines.append(f"Warning: {len(keys)} keys of {lora} matched nothing in this model, and were left out:")
            lines += [f"  {shortened(key)}" for key in keys[:_MOST_KEYS_SHOWN]]
            if len(keys) > _MOST_KEYS_SHOWN:
                lines.append(f"  and {len(keys) - _MOST_KEYS_SHOWN} more")
        return lines

    def __str__(self) -> str:
        sizes = f"{size_text(self.file_bytes)}, from {size_text(self.source_bytes)}"
        title = f"Dry run, so nothing was written: {sizes}" if self.dry_run else f"Wrote {self.path}: {sizes}"
        lines = [*self._size_lines(), *(self.provenance.lines() if self.provenance else []), *self._lora_lines()]
        lines += [f"Warning: {notice.message} {notice.remedy}".rstrip() for notice in self.warnings]
        return "\n".join(map(printable, [title, *(f"  {line}" for line in lines)]))
