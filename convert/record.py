"""The record of a conversion in its file's metadata, and whether an existing file's record is the same."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

from .. import __version__
from ..loaders.checkpoint import Checkpoint
from ..loaders.errors import CheckpointError
from ..loaders.files.model_files import ModelFiles
from ..loaders.files.stamps import FileStamp
from ..loaders.provenance import PROVENANCE_VERSION, STOCK_UNKNOWN, Provenance, read_provenance
from ..loaders.quantize.lora_files import Lora
from ..loaders.quantize_formats import AS_IS, EXPANDED, INT8
from .recipe import Recipe
from .write import TAKEN_NAME_REMEDY

_SOURCE, _CALIBRATION = "source model", "calibration"
_OPTIONS = ("search", "block_width", "keep", "include", "stock", "layer_formats", "mixed_with", "dialect", "diffusers")
_FIELDS = {
    "format": ("format",),
    "target size": ("target_bytes",),
    "set of options": _OPTIONS,
    "set of LoRAs": ("loras", "lora_sha256"),
    "choice of metadata": ("keep_metadata", "dropped_metadata"),
    _CALIBRATION: ("calibration_sha256",),
}
# For records older than the field.
_ADDED_FIELDS: dict[str, Any] = {"keep_metadata": [], "dropped_metadata": 0, "diffusers": False}

_HASHED_AT_ONCE = 1 << 24
_COARSEST_CLOCK_NS = 2 * 10**9  # FAT's, for the time at which a file was modified.
_hashes: dict[FileStamp, str] = {}  # A large model takes a minute, and a node asks again at each run.


def _sha256(stamp: FileStamp, file: BinaryIO, advance: Callable[[int], None]) -> str:
    if stamp in _hashes:
        advance(stamp.size)
        return _hashes[stamp]
    digest = hashlib.sha256()
    while piece := file.read(_HASHED_AT_ONCE):
        digest.update(piece)
        advance(len(piece))
    if time.time_ns() - stamp.modified > _COARSEST_CLOCK_NS:  # Or the file could change and keep its stamp.
        _hashes[stamp] = digest.hexdigest()
    return digest.hexdigest()


def _hash_of(path: Path) -> str:
    with open(path, "rb") as file:
        return _sha256(FileStamp.of(path, os.fstat(file.fileno())), file, lambda _: None)


def source_hashes(stamps: Sequence[FileStamp], advance: Callable[[int], None]) -> list[str]:
    """Of each whole file, as `sha256sum` and the model hubs give it."""
    with ExitStack() as stack:
        files = {stamp: stack.enter_context(open(stamp.path, "rb")) for stamp in stamps}
        for stamp, file in files.items():
            if FileStamp.of(stamp.path, os.fstat(file.fileno())).identity != stamp.identity:
                raise CheckpointError(stamp.path, "Another file took its name just now.", "Convert it again.")
        return [_sha256(stamp, file, advance) for stamp, file in files.items()]


def _lora_record(lora: Lora, declared_gains: list[float] | None) -> dict[str, Any]:
    record: dict[str, Any] = {"name": lora.path.name, "strength": lora.strength}
    if declared_gains:  # They may come from a file beside the LoRA, which its hash does not cover.
        record["declared_gains"] = declared_gains
    return record


def draft_provenance(
    checkpoint: Checkpoint,
    recipe: Recipe,
    dialect: str,
    loras: Sequence[Lora],
    gains: Mapping[Lora, list[float]],
    calibration: Path | None,
    runs: int,
) -> Provenance:
    """What is not known yet has a stand-in of full length, so that a file planned with this has room for it."""
    record = {
        "version": PROVENANCE_VERSION,
        "quantloader": __version__,
        **asdict(recipe),
        "keep": list(recipe.keep),
        "include": list(recipe.include),
        "keep_metadata": list(recipe.keep_metadata),
        "layer_formats": [list(pair) for pair in recipe.layer_formats],
        "loras": [_lora_record(lora, gains.get(lora)) for lora in loras],
        "lora_sha256": [_hash_of(lora.path) for lora in loras],
        "dropped_metadata": len(checkpoint.metadata),
        "dialect": dialect,
        "calibration_sha256": None if calibration is None else _hash_of(calibration),
        "calibration_runs": runs,
        "tuned_layers": len(checkpoint.tensors) + len(checkpoint.layers) + len(checkpoint.kitchen_layers),
        "source_sha256": ["0" * 64] * len(checkpoint.stamps),
        "stock_reads": STOCK_UNKNOWN,
    }
    earlier = read_provenance(checkpoint.metadata)
    return Provenance(record, []) if earlier is None else earlier.followed_by(record)


def amend_record(provenance: Provenance, **fields: Any) -> Provenance:
    return replace(provenance, record=provenance.record | fields)


class MadeDifferently(FileExistsError):
    """`runs` is of the calibration that the file was made with."""

    def __init__(self, path: Path, differences: list[str], runs: object) -> None:
        self.only_by_calibration, self.runs = differences == [_CALIBRATION], runs
        made = " and ".join(f"another {each}" for each in differences)
        super().__init__(f"{path} already exists, and was made with {made}. {TAKEN_NAME_REMEDY}")


def _read_record(path: Path) -> Provenance | None:
    try:
        with closing(ModelFiles(path)) as file:
            return read_provenance(file.metadata)
    except (CheckpointError, OSError):
        return None


def provenance_of(path: Path) -> Provenance | None:
    """None unless the file is whole, and records all that went into it."""
    provenance = _read_record(path)
    return provenance if provenance and "lora_sha256" in provenance.record else None


def tuned_runs(record: Mapping[str, Any]) -> int:
    """The runs that a file's weights were tuned to, at least 1 if any were."""
    if not record.get("calibration_sha256") or record.get("tuned_layers") == 0:
        return 0
    if "tuned_layers" not in record and record["format"] in (EXPANDED, AS_IS, INT8):  # These took no calibration then.
        return 0
    runs = record.get("calibration_runs")
    return max(runs, 1) if isinstance(runs, int) else 1


def calibrated_runs(path: Path) -> int:
    """`tuned_runs` of the file at `path`. 0 if it is missing, or not one that we wrote."""
    provenance = _read_record(path)
    return 0 if provenance is None else tuned_runs(provenance.record)


def list_differences(existing: Provenance, wanted: Provenance, source_hashes: Callable[[], list[str]]) -> list[str]:
    """In words. Hashing the source takes long, so it is left out where the answer is clear without it."""
    found = [
        words
        for words, fields in _FIELDS.items()
        if any(existing.record.get(field, _ADDED_FIELDS.get(field)) != wanted.record[field] for field in fields)
    ]
    if not found and tuned_runs(wanted.record) and not tuned_runs(existing.record):
        found.append(_CALIBRATION)
    if found in ([], [_CALIBRATION]) and existing.record.get("source_sha256") != source_hashes():
        found.append(_SOURCE)
    return found
