"""Recording a calibration for the converter, in native and in WanVideoWrapper graphs.

A calibration's name has a numbered file in output/ for each model that was recorded under it.
"""

import os
import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import folder_paths
from comfy_api.latest import io

from ..hosts.comfyui.execution import running_node
from . import folders
from .widgets import CATEGORY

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


def _schema(node_id: str, display_name: str, model: Any) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=display_name,
        category=CATEGORY,
        description="Watches the model while you sample as usual, so that Convert to FP8/NVFP4 can stay much "
        "closer to the original at the same size. Your pictures do not change.",
        inputs=[
            model.Input("model", tooltip="The model that you will convert, from any loader, after its LoRAs."),
            io.String.Input(
                "filename_prefix",
                default=DEFAULT_NAME,
                optional=True,
                tooltip="The calibration's name in the output folder. Every run of this model adds to it, in any "
                "workflow, until you reset it. Another model, or a finetune, gets the next number.",
            ),
            io.Boolean.Input(
                "rank_layers",
                default=True,
                optional=True,
                tooltip="Also measure which layers deserve 8 bits in the mixed format. It runs the model about 20 "
                "more times in each sampling run. Turn it off for other formats.",
            ),
        ],
        outputs=[
            model.Output(display_name="model", tooltip="Sample with this. Each new prompt or seed adds one run."),
            io.String.Output(display_name="calibration", tooltip="The calibration's name, for Convert to FP8/NVFP4."),
        ],
    )


def _prompt_id() -> str:
    """In a script there is no prompt, and each sampling is a run of its own."""
    node = running_node()
    return uuid.uuid4().hex if node is None else node.prompt_id


def _calibrating(
    host: ModuleType, model: Any, filename_prefix: str = DEFAULT_NAME, rank_layers: bool = True
) -> io.NodeOutput:
    from ..convert.calibration.recorder import GrowingCalibrator

    path = file_to_grow(filename_prefix, host.model_tensors(model))
    calibrator, name = GrowingCalibrator(path, _prompt_id), name_of(path)
    clone = host.calibrating(model, calibrator, rank_layers, calibrator.save_run)
    return io.NodeOutput(clone, name + folders.SUFFIX, ui={"calibration": [name]})


class _RunsAgainAfterReset(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str | None = DEFAULT_NAME, **_: Any) -> int:
        return times_reset(filename_prefix)


class Calibrate(_RunsAgainAfterReset):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("QuantLoaderCalibrate", "Calibrate FP8/NVFP4", io.Model)

    @classmethod
    def execute(cls, model: Any, **widgets: Any) -> io.NodeOutput:
        from ..hosts.comfyui import calibration

        return _calibrating(calibration, model, **widgets)


class WanVideoCalibrate(_RunsAgainAfterReset):
    @classmethod
    def define_schema(cls) -> io.Schema:
        display_name = "Calibrate FP8/NVFP4 (WanVideoWrapper)"
        return _schema("QuantLoaderWanVideoCalibrate", display_name, io.Custom("WANVIDEOMODEL"))

    @classmethod
    def execute(cls, model: Any, **widgets: Any) -> io.NodeOutput:
        from ..hosts.wanvideo import calibration

        return _calibrating(calibration, model, **widgets)


NODES = [Calibrate, WanVideoCalibrate]
