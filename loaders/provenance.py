"""How a converted file was made, as its metadata records it. It names no folder, time or machine."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .errors import shortened

PROVENANCE_KEY, PROVENANCE_VERSION = "quantloader", 2
STOCK_READS, STOCK_CANNOT, STOCK_UNKNOWN = "yes", "no", "unknown"

_MOST_STEPS = 8  # Of the conversions before this one.
_LONGEST_RECORD = 1 << 20
_STOCK_SENTENCES = {
    STOCK_READS: "ComfyUI's own loader reads this file.",
    STOCK_CANNOT: "ComfyUI's own loader cannot read this file: load it with this pack's nodes.",
    STOCK_UNKNOWN: "ComfyUI's own loaders are not known to read this kind of file, and may render noise from it.",
}
_SETTINGS = {
    "target_bytes": "at most {} bytes",
    "layer_formats": "formats by pattern: {}",
    "keep": "kept: {}",
    "include": "included: {}",
}


def _text(value: Any) -> str:
    """A field in words. A file may hold anything there."""
    if isinstance(value, list):
        pieces = ("=".join(map(str, each)) if isinstance(each, list) else str(each) for each in value)
        return shortened(", ".join(pieces), 400)
    return shortened(str(value))


@dataclass(frozen=True)
class Provenance:
    record: dict[str, Any]  # The last conversion's options, inputs and verdict.
    history: list[dict[str, Any]]  # The records of those before it, the latest first.

    def to_dict(self) -> dict[str, Any]:
        return self.record | {"history": self.history}

    def to_text(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def followed_by(self, record: dict[str, Any]) -> Provenance:
        return Provenance(record, [self.record, *self.history][:_MOST_STEPS])

    def _recipe(self) -> str:
        record = self.record
        words = [_text(record.get("format"))]
        if record.get("format") == "mixed" and record.get("mixed_with"):
            words.append(f"with {_text(record['mixed_with'])}")
        if record.get("search") is False:
            words.append("no search")
        words += [phrase.format(_text(record[name])) for name, phrase in _SETTINGS.items() if record.get(name)]
        return f"Recipe: {'; '.join(words)} (quantloader {_text(record.get('quantloader'))})."

    def _calibration(self) -> str:
        digest, runs = self.record.get("calibration_sha256"), self.record.get("calibration_runs")
        if not digest:
            return "Calibration: none."
        if self.record.get("tuned_layers") == 0:
            return "Calibration: one was given, but no weight was tuned."
        counted = f"{_text(runs)} sampling run{'s' * (runs != 1)}, " if runs else ""
        return f"Calibration: {counted}SHA-256 {_text(digest)}."

    def lines(self) -> list[str]:
        record, lines = self.record, [self._recipe()]
        if isinstance(loras := record.get("loras"), list) and loras:
            merged = [f"{lora.get('name')} at {lora.get('strength')}" for lora in loras if isinstance(lora, dict)]
            lines.append(f"Merged LoRAs: {_text(merged)}.")
        lines.append(self._calibration())
        if record.get("source_sha256"):
            lines.append(f"Source: SHA-256 {_text(record['source_sha256'])}.")
        if self.history:
            lines.append(f"Converted before, latest first: {_text([step.get('format') for step in self.history])}.")
        if sentence := _STOCK_SENTENCES.get(str(record.get("stock_reads"))):
            lines.append(sentence)
        return lines


def _is_shallow(value: Any, levels: int) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return levels > 0 and all(_is_shallow(each, levels - 1) for each in inner)
    return True


def _parsed(text: Any) -> dict[str, Any] | None:
    try:
        record = json.loads(text, parse_constant=str)
    except (TypeError, ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and "format" in record and _is_shallow(record, 6) else None


def read_provenance(metadata: Mapping[str, str]) -> Provenance | None:
    """None if the converter did not write the file, or its record is damaged."""
    steps: list[dict[str, Any]] = []
    record = _parsed(metadata.get(PROVENANCE_KEY))
    while record is not None and len(steps) <= _MOST_STEPS:
        history, earlier = record.pop("history", None), record.pop("source_recipe", None)
        steps.append(record)
        if isinstance(history, list):
            steps += [step for step in history if isinstance(step, dict)]
        record = _parsed(earlier)  # Version 1 held the record before it as a string.
    steps = steps[: _MOST_STEPS + 1]
    if not steps or len(json.dumps(steps)) > _LONGEST_RECORD:
        return None
    return Provenance(steps[0], steps[1:])
