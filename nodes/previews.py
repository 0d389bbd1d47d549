"""The reports that the browser shows on a node, from the node's type and the values of its widgets."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import folder_paths

from ..hosts.comfyui.devices import model_device, text_encoder_device
from ..loaders.errors import CheckpointError, shortened
from ..loaders.options import Options
from .browser_text import FOLDERS, error_fields, without_folders
from .last_runs import LastRun, Place, last_run
from .loader_inputs import CHECKPOINT, FILE_INPUTS, TEXT_ENCODER, chosen_files, chosen_options

if TYPE_CHECKING:
    from ..loaders.checkpoint import Checkpoint
    from ..loaders.report import Report

INSPECTOR = "QuantLoaderInspect"

_MOST_METADATA = 200
_BUNDLED_ENCODERS = ("text_encoders.", "text_encoder.", "cond_stage_model.", "conditioner.")


class NotListed(FileNotFoundError):
    def __init__(self, folder: str, name: object) -> None:
        self.cause = f"{shortened(str(name))} is not in ComfyUI's {shortened(folder)} folder."
        self.remedy = "Put it there and press R to refresh the lists, or pick another file."
        super().__init__(f"{self.cause} {self.remedy}")


def listed_path(folder: str, name: Any) -> str:
    """Only a name from ComfyUI's own list becomes a path."""
    listed = folder in FOLDERS and name in folder_paths.get_filename_list(folder)
    path = folder_paths.get_full_path(folder, name) if listed else None
    if path is None:
        raise NotListed(folder, name)
    return str(path)


def inspector_files() -> list[str]:
    return [f"{folder}/{name}" for folder in FOLDERS for name in folder_paths.get_filename_list(folder)]


def inspector_path(file: Any) -> str:
    folder, _, name = str(file).partition("/")
    return listed_path(folder, name)


def _report_of(checkpoint: Checkpoint, options: Options, device: Any = None) -> Report:
    from ..loaders.report import describe

    device = device or model_device()
    report = describe(checkpoint, options, device)
    if any(name.startswith(_BUNDLED_ENCODERS) for name in checkpoint.layers):
        # The checkpoint loader runs its text encoder as `exact`, whatever `matmul` says.
        exact = describe(checkpoint, replace(options, matmul="exact"), device)
        pairs = zip(report.layers, exact.layers, strict=True)
        report.layers = [other if layer.name.startswith(_BUNDLED_ENCODERS) else layer for layer, other in pairs]
    return report


def file_report(path: str, options: Options) -> tuple[Report, dict[str, str]]:
    """The report and the metadata, from the header: nothing is mapped, and no file stays open."""
    from ..hosts.comfyui.files import read_file

    checkpoint = read_file(path, options)
    return _report_of(checkpoint, options), checkpoint.metadata


def _planned_report(node: str, paths: list[str], options: Options, on_cpu: bool) -> Report:
    """What a loader would make of these files, likewise from their headers."""
    import torch

    from ..hosts.comfyui import file_kinds
    from ..hosts.comfyui.encoder_files import encoder_part
    from ..hosts.comfyui.files import read_file
    from ..hosts.model_reports import with_precise_steps

    checks = {TEXT_ENCODER: file_kinds.check_text_encoder, CHECKPOINT: file_kinds.check_all_in_one}
    checkpoints = [read_file(path, options) for path in paths]
    for checkpoint in checkpoints:
        checks.get(node, file_kinds.check_diffusion_model)(checkpoint)
    if node != TEXT_ENCODER:
        return with_precise_steps(_report_of(checkpoints[0], options), options)
    device = torch.device("cpu") if on_cpu else text_encoder_device()
    reports = [_report_of(encoder_part(checkpoint), options, device) for checkpoint in checkpoints]
    return reduce(lambda one, other: one.joined(other), reports)


def _public(report: Report) -> dict[str, Any]:
    fields = report.to_dict()
    return fields | {
        "path": os.path.basename(report.path),
        "evidence": [without_folders(sentence) for sentence in report.evidence],
        "warnings": [{key: without_folders(text) for key, text in notice.items()} for notice in fields["warnings"]],
    }


def _card(report: Report) -> dict[str, Any]:
    return _public(report) | {"layers": []}  # A card needs only the groups.


def _answer(node: str, inputs: Mapping[str, Any], place: Place | None) -> dict[str, Any]:
    options = chosen_options(node, inputs)
    if node == INSPECTOR:
        report, metadata = file_report(inspector_path(inputs.get("file")), options)
        entries = [[shortened(key), shortened(value, 2000)] for key, value in metadata.items()]
        return {"report": _public(report), "loaded": False, "metadata": entries[:_MOST_METADATA]}

    if node not in FILE_INPUTS:
        raise ValueError(f"node must be one of {', '.join([*FILE_INPUTS, INSPECTOR])}.")
    paths = [listed_path(folder, name) for folder, name in chosen_files(node, inputs)]
    run = place and last_run(node, inputs, place)
    if isinstance(run, LastRun):
        return {"report": _card(run.report) | {"loras": dict(run.loras)}, "loaded": True}
    planned = _planned_report(node, paths, options, inputs.get("device") == "cpu")
    return {"error": run} if run else {"report": _card(planned), "loaded": False}


def preview(node: str, inputs: Mapping[str, Any], place: Place | None = None) -> dict[str, Any]:
    """`{"report", "loaded"}`, or `{"error"}` for a file that is missing, cannot be read or has failed to load."""
    try:
        return _answer(node, inputs, place)
    except NotListed as error:
        return {"error": {"cause": error.cause, "remedy": error.remedy}}
    except CheckpointError as error:
        return {"error": error_fields(error)}
