"""Tells whether a file that is already there is the one that a conversion would write."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ..loaders.errors import CheckpointError
from ..loaders.files.checkpoint import Checkpoint
from ..loaders.provenance import Provenance, read_provenance
from .atomic import TAKEN_NAME_REMEDY

_SOURCE, _CALIBRATION = "source model", "calibration"
_OPTIONS = ("search", "block_width", "keep", "include", "stock", "layer_formats", "mixed_with", "dialect")
_FIELDS = {
    "format": ("format",),
    "target size": ("target_bytes",),
    "set of options": _OPTIONS,
    "set of LoRAs": ("loras", "lora_sha256"),
    _CALIBRATION: ("calibration_sha256",),
}


class MadeDifferently(FileExistsError):
    """`runs` is of the calibration that the file was made with."""

    def __init__(self, path: Path, differences: list[str], runs: object) -> None:
        self.only_by_calibration, self.runs = differences == [_CALIBRATION], runs
        made = " and ".join(f"another {each}" for each in differences)
        super().__init__(f"{path} already exists, and was made with {made}. {TAKEN_NAME_REMEDY}")


def provenance_of(path: Path) -> Provenance | None:
    """None unless the file is whole, and records all that went into it."""
    try:
        with closing(Checkpoint(path)) as file:
            provenance = read_provenance(file.metadata)
    except (CheckpointError, OSError):
        return None
    return provenance if provenance and "lora_sha256" in provenance.record else None


def differences(existing: Provenance, wanted: Provenance, source_hashes: Callable[[], list[str]]) -> list[str]:
    """In words. Hashing the source takes long, so it is left out where the answer is clear without it."""
    found = [
        words
        for words, fields in _FIELDS.items()
        if any(existing.record.get(field) != wanted.record[field] for field in fields)
    ]
    if found in ([], [_CALIBRATION]) and existing.record.get("source_sha256") != source_hashes():
        found.append(_SOURCE)
    return found
