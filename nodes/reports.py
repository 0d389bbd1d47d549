"""The reports that the browser shows on a node, from the node's type and the values of its widgets."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

from ..hosts.comfyui.execution import model_device, text_encoder_device
from ..loaders.errors import CheckpointError, shortened
from ..loaders.options import Options
from . import folders
from .loaders import CHECKPOINT, FILE_INPUTS, TEXT_ENCODER, WAN_MODEL, chosen_files, chosen_options
from .messages import error_fields, for_panel
from .runs import PanelNode, loader_result
from .widgets import option_notes

if TYPE_CHECKING:
    from ..loaders.checkpoint import Checkpoint
    from ..loaders.report import Report

INSPECTOR = "QuantLoaderInspect"

_MOST_METADATA = 200
_BUNDLED_ENCODERS = ("text_encoders.", "text_encoder.", "cond_stage_model.", "conditioner.")


def inspector_path(file: Any) -> str:
    folder, _, name = str(file).partition("/")
    return folders.listed_path(folder, name)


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
    from ..hosts.wanvideo.loading import check_wan_model

    checkpoints = [read_file(path, options) for path in paths]
    if node != TEXT_ENCODER:
        checks = {CHECKPOINT: file_kinds.check_all_in_one, WAN_MODEL: check_wan_model}
        checks.get(node, file_kinds.check_diffusion_model)(checkpoints[0])
        return with_precise_steps(_report_of(checkpoints[0], options), options)
    doubts = file_kinds.check_text_encoders(checkpoints)
    device = torch.device("cpu") if on_cpu else text_encoder_device()
    reports = [_report_of(encoder_part(checkpoint), options, device) for checkpoint in checkpoints]
    report = reduce(lambda one, other: one.joined(other), reports)
    return replace(report, warnings=[*doubts, *report.warnings])


def _public(report: Report) -> dict[str, Any]:
    fields = report.to_dict()
    texts = {name: for_panel(fields[name]) for name in ("evidence", "warnings")}
    return fields | texts | {"path": os.path.basename(report.path)}


def _inspector_answer(file: Any, options: Options) -> dict[str, Any]:
    report, metadata = file_report(inspector_path(file), options)
    entries = [[shortened(key), shortened(value, 2000)] for key, value in metadata.items()]
    return {"report": _public(report), "loaded": False, "metadata": entries[:_MOST_METADATA]}


def _loader_answer(type: str, inputs: Mapping[str, Any], options: Options, node: PanelNode | None) -> dict[str, Any]:
    """A loader's panel needs the groups, and not each layer."""
    paths = [folders.listed_path(folder, name) for folder, name in chosen_files(type, inputs)]
    result = None if node is None else loader_result(node, inputs)
    if result is not None and result.report is not None:
        return {"report": _public(result.report) | {"layers": [], "loras": dict(result.loras)}, "loaded": True}
    planned = _planned_report(type, paths, options, inputs.get("device") == "cpu")  # Its error is the more exact one.
    if result is not None:
        return {"error": result.error}
    return {"report": _public(planned) | {"layers": []}, "loaded": False}


def preview(type: str, inputs: Mapping[str, Any], node: PanelNode | None = None) -> dict[str, Any]:
    """`{"report", "loaded", ...}`, or `{"error"}` for a file that is missing, unreadable or has failed to load."""
    if type not in (*FILE_INPUTS, INSPECTOR):
        raise ValueError(f"node must be one of {', '.join([*FILE_INPUTS, INSPECTOR])}.")
    options = chosen_options(type, inputs)
    try:
        if type == INSPECTOR:
            answer = _inspector_answer(inputs.get("file"), options)
        else:
            answer = _loader_answer(type, inputs, options, node)
    except (folders.NotListedError, CheckpointError) as error:
        return {"error": error_fields(error)}
    return answer | {"notes": option_notes(options)}
