"""The reports that the browser shows on a node, from the node's type and the values of its widgets."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import folder_paths

from ..loaders.errors import CheckpointError, shortened
from ..loaders.options import Options
from .loader_inputs import FILE_INPUTS, TEXT_ENCODER, chosen_files, chosen_options

if TYPE_CHECKING:
    from ..loaders.report import Report

INSPECTOR = "QuantLoaderInspect"
FOLDERS = ("diffusion_models", "text_encoders", "checkpoints")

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


def file_report(
    path: str, options: Options, device: Any = None, is_encoder: bool = False
) -> tuple[Report, dict[str, str]]:
    """The report and the metadata, from the header: nothing is mapped, and no file stays open."""
    import comfy.model_management

    from ..loaders.hosts.comfyui.encoder_files import encoder_part
    from ..loaders.hosts.comfyui.files import read_file
    from ..loaders.report import describe

    reading = read_file(path, options, low_rank=True)
    if is_encoder:
        reading = encoder_part(reading)
    device = device or comfy.model_management.get_torch_device()
    report = describe(reading, options, device)
    if any(name.startswith(_BUNDLED_ENCODERS) for name in reading.layers):
        # The checkpoint loader runs its text encoder as `exact`, whatever `matmul` says.
        exact = describe(reading, replace(options, matmul="exact"), device)
        pairs = zip(report.layers, exact.layers, strict=True)
        report.layers = [other if layer.name.startswith(_BUNDLED_ENCODERS) else layer for layer, other in pairs]
    return report, reading.metadata


def _loader_report(node: str, paths: list[str], options: Options, on_cpu: bool) -> tuple[Report, bool]:
    """The report, and whether it is of a model that has been loaded."""
    import comfy.model_management
    import torch

    from ..loaders.hosts.model_reports import latest_report, with_precise_steps

    live = latest_report(paths[0], options)
    if node != TEXT_ENCODER:
        return (live, True) if live else (with_precise_steps(file_report(paths[0], options)[0], options), False)
    device = torch.device("cpu") if on_cpu else comfy.model_management.text_encoder_device()
    reports = [file_report(path, options, device, is_encoder=True)[0] for path in paths]
    planned = reduce(lambda one, other: one.joined(other), reports)
    # A loaded model is found by its first file alone, so it may have had other further ones, or another device.
    if live and (live.file_bytes, live.device) == (planned.file_bytes, planned.device):
        return live, True
    return planned, False


def _without_folders(text: str) -> str:
    """Where the server keeps its models is none of the browser's business."""
    roots = {root for folder in FOLDERS for root in folder_paths.get_folder_paths(folder)}
    for root in sorted(roots | set(map(os.path.realpath, roots)), key=len, reverse=True):
        text = text.replace(os.path.join(root, ""), "").replace(root, os.path.basename(root))
    return text


def _public(report: Report) -> dict[str, Any]:
    fields = report.to_dict()
    return fields | {
        "path": os.path.basename(report.path),
        "evidence": [_without_folders(sentence) for sentence in report.evidence],
        "warnings": [{key: _without_folders(text) for key, text in notice.items()} for notice in fields["warnings"]],
    }


def _answer(node: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    options = chosen_options(node, inputs)
    if node == INSPECTOR:
        report, metadata = file_report(inspector_path(inputs.get("file")), options)
        entries = [[shortened(key), shortened(value, 2000)] for key, value in metadata.items()]
        return {"report": _public(report), "loaded": False, "metadata": entries[:_MOST_METADATA]}

    if node not in FILE_INPUTS:
        raise ValueError(f"node must be one of {', '.join([*FILE_INPUTS, INSPECTOR])}.")
    paths = [listed_path(folder, name) for folder, name in chosen_files(node, inputs)]
    report, loaded = _loader_report(node, paths, options, inputs.get("device") == "cpu")
    return {"report": _public(report) | {"layers": []}, "loaded": loaded}  # A card needs only the groups.


def preview(node: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`{"report", "loaded"}`, or `{"error"}` for a file that is missing or cannot be read."""
    try:
        return _answer(node, inputs)
    except NotListed as error:
        return {"error": {"cause": error.cause, "remedy": error.remedy}}
    except CheckpointError as error:
        place = os.path.basename(error.path) + (f", layer {shortened(error.layer)}" if error.layer else "")
        cause = f"{place}: {shortened(_without_folders(error.cause), 1000)}"
        return {"error": {"cause": cause, "remedy": _without_folders(error.remedy)}}
