"""What `quantloader doctor` stores for later runs: the kernels that a user has switched off, and those it demoted."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..devices import DeviceInfo
from .case import Length

VERSION = 1
_SWITCHED_OFF, _DEMOTED = "switched-off.json", "demoted.json"


def folder() -> Path:
    if chosen := os.environ.get("QUANTLOADER_CACHE"):
        return Path(chosen)
    home = Path(os.path.expanduser("~"))
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or home / "AppData" / "Local") / "quantloader"
    if sys.platform == "darwin":
        return home / "Library" / "Caches" / "quantloader"
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache") / "quantloader"


def _read(name: str, field: str) -> Any:
    """A file that is damaged, or of another version, counts as absent."""
    with suppress(OSError, ValueError, RecursionError):
        content = json.loads((folder() / name).read_bytes())
        if isinstance(content, dict) and content.get("version") == VERSION:
            return content.get(field)
    return None


def _write(name: str, field: str, value: Any) -> None:
    folder().mkdir(parents=True, exist_ok=True)
    draft = folder() / f"{name}.{os.getpid()}.new"
    try:
        draft.write_text(json.dumps({"version": VERSION, field: value}, indent=1), "utf-8")
        draft.replace(folder() / name)
    finally:
        draft.unlink(missing_ok=True)


def switched_off() -> frozenset[str]:
    """The ids of kernels and backends. They hold for every GPU, and outlast updates and `doctor --reset`."""
    kernel_ids = _read(_SWITCHED_OFF, "routes")
    return frozenset(map(str, kernel_ids)) if isinstance(kernel_ids, list) else frozenset()


def store_switched_off(kernel_ids: Collection[str]) -> None:
    _write(_SWITCHED_OFF, "routes", sorted(kernel_ids))


def _demotions_by_gpu() -> dict[str, Any]:
    stored = _read(_DEMOTED, "gpus")
    return stored if isinstance(stored, dict) else {}


def demotions(gpu: DeviceInfo) -> frozenset[tuple[str, Length]]:
    """Each kernel id with a length of input for which this model of GPU skips its row. They outlast updates."""
    stored = _demotions_by_gpu().get(gpu.name)
    if not isinstance(stored, dict):
        return frozenset()
    lists = {kernel_id: names for kernel_id, names in stored.items() if isinstance(names, list)}
    return frozenset((each, length) for each in lists for length in Length if length.name.lower() in lists[each])


def store_demotions(gpu: DeviceInfo, lengths: Mapping[str, Collection[Length]]) -> None:
    """Replaces this model of GPU's demotions. `lengths` go by kernel id."""
    names = {kernel_id: [length.name.lower() for length in sorted(each)] for kernel_id, each in lengths.items() if each}
    _write(_DEMOTED, "gpus", _demotions_by_gpu() | {gpu.name: names})


def reset() -> int:
    """Deletes the demotions. Returns the number of files."""
    path = folder() / _DEMOTED
    count = int(path.is_file())
    path.unlink(missing_ok=True)
    return count
