"""The record of a conversion in its file's metadata, and whether an existing file's record is the same."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

from .. import __version__
from ..loaders.checkpoint import Checkpoint
from ..loaders.errors import CheckpointError
from ..loaders.files.model_files import ModelFiles
from ..loaders.files.stamps import FileStamp
from ..loaders.provenance import PROVENANCE_KEY, PROVENANCE_VERSION, STOCK_UNKNOWN, Provenance, read_provenance
from ..loaders.quantize.values import Lora
from .recipe import Recipe
from .write import TAKEN_NAME_REMEDY

_STALE_METADATA = ("modelspec.hash_sha256",)  # It is a hash of the old tensors.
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


def draft_provenance(
    checkpoint: Checkpoint, recipe: Recipe, dialect: str, loras: Sequence[Lora], calibration: Path | None, runs: int
) -> Provenance:
    """What is not known yet has a stand-in of full length, so that a file planned with this has room for it."""
    record = {
        "version": PROVENANCE_VERSION,
        "quantloader": __version__,
        **asdict(recipe),
        "keep": list(recipe.keep),
        "include": list(recipe.include),
        "layer_formats": [list(pair) for pair in recipe.layer_formats],
        "loras": [{"name": lora.path.name, "strength": lora.strength} for lora in loras],
        "lora_sha256": [_hash_of(lora.path) for lora in loras],
        "dialect": dialect,
        "calibration_sha256": None if calibration is None else _hash_of(calibration),
        "calibration_runs": runs,
        "source_sha256": ["0" * 64] * len(checkpoint.stamps),
        "stock_reads": STOCK_UNKNOWN,
    }
    earlier = read_provenance(checkpoint.metadata)
    return Provenance(record, []) if earlier is None else earlier.followed_by(record)


def amended(provenance: Provenance, **fields: Any) -> Provenance:
    return replace(provenance, record=provenance.record | fields)


def with_provenance(checkpoint: Checkpoint, provenance: Provenance) -> Checkpoint:
    metadata = {key: value for key, value in checkpoint.metadata.items() if key not in _STALE_METADATA}
    return replace(checkpoint, metadata=metadata | {PROVENANCE_KEY: provenance.to_text()})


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
        with closing(ModelFiles(path)) as file:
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
