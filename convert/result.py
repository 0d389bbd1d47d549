"""What a conversion did, or in a dry run would do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from ..loaders.checkpoint import Notice
from ..loaders.errors import printable, shortened
from ..loaders.provenance import STOCK_READS, Provenance
from ..loaders.report import size_text
from .patterns import PatternMatch

RESULT_VERSION = 1
HIGH_PRECISION = "high precision"
THIS_PACK, STOCK, DIFFUSERS = "quantloader", "stock ComfyUI", "diffusers"

_MOST_KEYS_SHOWN = 20


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _first_keys(keys: list[str]) -> list[str]:
    shown = [shortened(key) for key in keys[:_MOST_KEYS_SHOWN]]
    if len(keys) > _MOST_KEYS_SHOWN:
        shown.append(f"and {len(keys) - _MOST_KEYS_SHOWN} more")
    return shown


@dataclass(frozen=True)
class ConversionResult:
    path: str
    file_bytes: int  # In a dry run, the most that the file would take.
    source_bytes: int
    layers: dict[str, str]  # The format of each quantized layer.
    high_precision: list[str]  # The other linear layers.
    merged_tensors: int
    stock_reads: str  # Whether ComfyUI's own loader reads the file: "yes", "no" or "unknown".
    warnings: list[Notice]
    bytes_by_format: dict[str, int] = field(default_factory=dict)  # "high precision" has every unquantized tensor.
    unmatched_keys: dict[str, list[str]] = field(default_factory=dict)  # By the name of each LoRA that has any.
    provenance: Provenance | None = None
    dry_run: bool = False
    reused: bool = False  # The file was there already, made from the same inputs.
    patterns: list[PatternMatch] = field(default_factory=list)
    tuned_layers: list[str] = field(default_factory=list)  # Those whose rounding a calibration steered.
    tuned_runs: int = 0  # The calibration's runs, if it tuned any layer.
    opens_in: list[str] = field(default_factory=list)  # The programs that are known to open the file.
    dropped_metadata: list[str] = field(default_factory=list)  # The keys of the source's that were left out.

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": RESULT_VERSION,
            **asdict(self),
            "stock_reads_it": self.stock_reads == STOCK_READS,  # A key of version 1.
            "provenance": self.provenance and self.provenance.to_dict(),
        }

    def _size_lines(self) -> list[str]:
        counts = Counter(self.layers.values()) | Counter({HIGH_PRECISION: len(self.high_precision)})
        lines = []
        for format, nbytes in self.bytes_by_format.items():
            layers = _counted(counts[format], "layer")
            others = " and all other tensors" if format == HIGH_PRECISION else ""
            lines.append(f"{format}: {layers}{others}, {size_text(nbytes)}")
        return lines

    def title(self, name: str) -> str:
        sizes = f"{size_text(self.file_bytes)}, from {size_text(self.source_bytes)}"
        if self.dry_run:
            return f"Dry run, so nothing was written: {sizes}"
        if self.reused:
            return f"{name} was already made from the same inputs: {sizes}"
        return f"Wrote {name}: {sizes}"

    def contents(self) -> list[str]:
        lines = [*self._size_lines(), *map(str, self.patterns)]
        if self.merged_tensors:
            lines.append(f"LoRAs {'would be' if self.dry_run else 'were'} merged into {self.merged_tensors} tensors.")
        if self.tuned_layers:
            runs = _counted(self.tuned_runs, "run") if self.tuned_runs else "the calibration"
            lines.append(f"Tuned {_counted(len(self.tuned_layers), 'layer')} to {runs}.")
        if self.dropped_metadata:
            lines.append(f"Left out of the metadata: {', '.join(_first_keys(self.dropped_metadata))}.")
        return [*lines, self._programs()]

    def _programs(self) -> str:
        sentence = f"It opens in: {', '.join(self.opens_in)}."
        if DIFFUSERS not in self.opens_in:
            return f"{sentence} In diffusers, load it with quantloader.load_model."
        config = ", quantization_config=BFLQuantizationConfig()" if self.layers else ""
        return f"{sentence} In diffusers, call from_single_file(FILE, config=FOLDER{config})."

    def unmatched_lines(self) -> Iterator[tuple[str, list[str]]]:
        """For each LoRA with keys that were left out, a sentence and the first of them."""
        for lora, keys in self.unmatched_keys.items():
            yield f"{len(keys)} keys of {lora} matched nothing in this model, and were left out", _first_keys(keys)

    def __str__(self) -> str:
        lines = [*self.contents(), *(self.provenance.lines() if self.provenance else [])]
        for sentence, keys in self.unmatched_lines():
            lines += [f"Warning: {sentence}:", *(f"  {key}" for key in keys)]
        lines += [f"Warning: {notice.message} {notice.remedy}".rstrip() for notice in self.warnings]
        return "\n".join(map(printable, [self.title(self.path), *(f"  {line}" for line in lines)]))
