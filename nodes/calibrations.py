"""Calibrations by name. A name has a numbered file in output/ for each model that was recorded under it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import folder_paths

from . import folders

DEFAULT_NAME = "calibration/model"

_NUMBER = "_[0-9]{5}"
_USUAL_FOLDER = "calibration"
_MODEL_FOLDERS = {"diffusion_models", "clip", "checkpoints", "loras", "vae"}  # Those that ComfyUI keeps in output/.
_in_use: defaultdict[str, set[Path]] = defaultdict(set)
_resets: Counter[str] = Counter()


def name_of(path: Path) -> str:
    return path.relative_to(folder_paths.get_output_directory()).as_posix().removesuffix(folders.SUFFIX)


def runs_in(path: Path) -> int | None:
    """None if there is no calibration at `path`."""
    from ..convert.calibration.file import recorded_runs

    try:
        return recorded_runs(path)
    except (ValueError, OSError):
        return None


def summary(path: Path) -> dict[str, Any]:
    return {"name": name_of(path), "runs": runs_in(path)}


def files_named(name: str) -> list[Path]:
    """The file of just that name if it is a calibration, and then those with a number."""
    exact = folders.in_output(name)
    numbered = re.compile(re.escape(exact.stem) + _NUMBER)
    others = sorted(path for path in exact.parent.glob(f"*{folders.SUFFIX}") if numbered.fullmatch(path.stem))
    return [path for path in (exact, *others) if runs_in(path) is not None]


def all_files() -> list[Path]:
    output, found = folder_paths.get_output_directory(), []
    for folder, subfolders, names in os.walk(output):
        if folder == output:
            subfolders[:] = set(subfolders) - _MODEL_FOLDERS
        found += [Path(folder, name) for name in names if name.endswith(folders.SUFFIX)]
    return sorted(path for path in found if runs_in(path) is not None)


def find(name: str) -> Path:
    """The one file that a name stands for. Its folder and its number may be left out."""
    for whole_name in (name, f"{_USUAL_FOLDER}/{name.strip()}"):
        if (exact := folders.in_output(whole_name)).is_file():
            return exact
        files = files_named(whole_name)
        if len(files) > 1:
            names = ", ".join(map(name_of, files))
            raise ValueError(f"Several calibrations are named {name!r}: {names}. Pick one from the node's list.")
        if files:
            return files[0]
    raise ValueError(f"There is no calibration named {name!r}. Pick one from the node's list, or record it first.")


def _new_file(name: str) -> Path:
    exact = folders.in_output(name)
    if re.search(f"{_NUMBER}$", exact.stem) and not exact.exists():  # It was picked from the list, and then reset.
        return exact
    return folders.in_output(folders.unused_name(name_of(exact)))


def file_to_grow(name: str, tensors: Mapping[str, Any]) -> Path:
    """This model's file under that name, which is started if there is none."""
    from ..convert.calibration.recorder import is_of_model, start_calibration

    path = next((path for path in files_named(name) if is_of_model(path, tensors)), None)
    if path is None:
        path = _new_file(name)
        start_calibration(path, tensors)
    _in_use[name].add(path)
    return path


def times_reset(name: str | None) -> int:
    """For a node's fingerprint: after a reset, a prompt that ComfyUI has cached must be sampled again.

    A name that comes through a link is not known yet, so any reset counts for it.
    """
    for each, paths in _in_use.items():
        if gone := {path for path in paths if not path.exists()}:
            paths -= gone
            _resets[each] += 1
    return _resets.total() if name is None else _resets[name]


def reset(name: str) -> None:
    path = folders.in_output(name)
    if runs_in(path) is None:
        raise ValueError(f"{name!r} is not a calibration, so nothing was deleted.")
    try:
        path.unlink()
    except OSError as error:
        raise ValueError(f"{name} could not be deleted: {error.strerror}. Try again once the run has ended.") from None
