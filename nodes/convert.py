"""Converting a model to a new file."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING, Any

import folder_paths
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..convert.recipe import FORMATS, MIXED_WITH, MIXED_WITH_NOTE
from ..loaders.errors import printable
from ..loaders.files.stamps import FileStamp
from ..loaders.options import DIALECT_CHOICES
from ..loaders.quantize_formats import DEFAULT_MIX
from . import calibrate, folders
from .convert_request import LORA_SLOTS, MOST_GIGABYTES, NO_LORA, ConvertRequest, runs_text
from .messages import errors_without_flags, for_panel, without_flags
from .runs import files_of_this_run
from .widgets import CATEGORY, FORMAT_ALIASES, format_tooltip

if TYPE_CHECKING:
    from ..convert import ConversionResult

_WAIT_FOR_RUNS = 3
_NAMING_FILES = ("model_name", "format", "output_name", "calibration", "lora_1", "lora_2", "lora_3")


def _rare(kind: Any, name: str, tooltip: str, **settings: Any) -> Any:
    return kind.Input(name, tooltip=tooltip, optional=True, advanced=True, **settings)


def _lora_inputs(slot: int) -> list[Any]:
    shared = {"optional": True, "advanced": slot > 1}
    names = [NO_LORA, *folder_paths.get_filename_list("loras")]
    tooltip = "A LoRA to bake into the new file."
    return [
        io.Combo.Input(f"lora_{slot}", options=names, default=NO_LORA, tooltip=tooltip, **shared),
        io.Float.Input(
            f"strength_{slot}", default=1.0, min=-100.0, max=100.0, step=0.01, tooltip="That LoRA's strength.", **shared
        ),
    ]


def _inputs() -> list[Any]:
    """Their order is part of saved workflows: add new ones at the end."""
    return [
        io.Combo.Input(
            "model_name",
            options=folders.model_names(),
            tooltip="The model to convert. A 16-bit file gives the best result. It is never changed.",
        ),
        io.Combo.Input("format", options=list(FORMATS), default="nvfp4", tooltip=format_tooltip(FORMATS)),
        io.String.Input(
            "output_name", default="", tooltip="The new file's name. Empty: the model's name and the format."
        ),
        io.Float.Input(
            "target_size_gb",
            default=0.0,
            min=0.0,
            max=MOST_GIGABYTES,
            step=0.001,  # Some front ends round a typed value to the step.
            round=False,
            optional=True,
            tooltip="For mixed: the largest size that the file may have. 0 gives 8 bits to a third of the model.",
        ),
        io.String.Input(
            "calibration",
            default="",
            optional=True,
            tooltip="For better quality, link the Calibrate node here, or pick one from the list below.",
        ),
        io.Latent.Input(
            "after", optional=True, tooltip="Link the last sampler that calibrates, so that converting waits for it."
        ),
        *(widget for slot in LORA_SLOTS for widget in _lora_inputs(slot)),
        _rare(io.String, "keep", "Layers to leave in 16 bits: parts of names, between commas.", default=""),
        _rare(io.String, "include", "Layers to quantize although they would be left alone.", default=""),
        _rare(io.Boolean, "search", "Search for the best scales. Off is faster, but noisier.", default=True),
        _rare(io.Int, "block_size", "For fp8-block: weights per scale.", default=64, min=2, max=4096),
        _rare(io.Boolean, "for_stock", "Only write a file that ComfyUI's own loader reads.", default=False),
        _rare(io.Combo, "dialect", "Which tool wrote the model.", options=list(DIALECT_CHOICES), default="auto"),
        _rare(io.Boolean, "overwrite", "Replace a file that already has this name.", default=False),
        _rare(
            io.String,
            "layer_formats",
            "Another format for some layers, between commas: attn=fp8-tensor, blocks.0.=bf16",
            default="",
        ),
        _rare(io.Combo, "mixed_with", MIXED_WITH_NOTE, options=list(MIXED_WITH), default=DEFAULT_MIX),
        io.Boolean.Input("dry_run", default=False, optional=True, tooltip="Only say how large the file would be."),
        io.Int.Input(
            "wait_for_runs",
            default=_WAIT_FOR_RUNS,
            min=1,
            max=10000,
            optional=True,
            tooltip="While a sampler is linked to after: convert only once the calibration has this many runs. "
            "Each new prompt or seed is one.",
        ),
        _rare(
            io.Boolean,
            "discard_calibration",
            "With overwrite: also replace a calibrated file with one that has no calibration.",
            default=False,
        ),
        _rare(
            io.Boolean,
            "for_diffusers",
            "Write FP8 or NVFP4 that diffusers opens without this pack. ComfyUI's own loader cannot read that file.",
            default=False,
        ),
    ]


def _output(request: ConvertRequest, file_name: Any, report: str, **panel: Any) -> io.NodeOutput:
    report, panel["calibration"] = without_flags(report), request.widgets.get("calibration") or None
    panel["stamp"] = request.destination_stamp()
    shown = {"text": [report], "panel": [for_panel(panel)], "files": files_of_this_run()}
    return io.NodeOutput(file_name, report, ui=shown)


def _convert(request: ConvertRequest, **changes: Any) -> ConversionResult:
    from ..convert import convert
    from ..hosts.comfyui.execution import progress_bar, quantizing_device
    from ..hosts.comfyui.lora_merging import merge_as_comfyui

    return convert(
        request.source(),
        request.destination()[0],
        request.format,
        device=quantizing_device(),
        progress=progress_bar(),
        allow_unmatched=True,
        host_merger=merge_as_comfyui,
        reuse=True,
        **request.options() | changes,
    )


def _refuse_to_discard_calibration(request: ConvertRequest) -> None:
    """`overwrite` is often left on, and a bypassed Calibrate node or another format loses the tuning unnoticed."""
    runs = request.calibrated_runs()
    if not runs or request.widgets.get("discard_calibration"):
        return
    if request.may_tune and (not request.widgets.get("overwrite") or _convert(request, dry_run=True).tuned_layers):
        return
    raise FileExistsError(
        f"{request.destination()[1]} already exists and is tuned to {runs_text(runs)}, while this conversion has no "
        "calibration that tunes it. Link one, choose another name, or turn on overwrite and discard_calibration."
    )


def _finished(request: ConvertRequest, name: str, result: ConversionResult) -> io.NodeOutput:
    logging.info("quantloader: %s", result)
    for lora, keys in result.unmatched_keys.items():  # The report shows only the first.
        logging.info("quantloader: These keys of %s matched nothing: %s", lora, printable(", ".join(keys)))
    warnings = [(notice.message, notice.remedy) for notice in result.warnings]
    assert result.provenance is not None
    record = result.provenance.lines()
    for sentence, keys in result.unmatched_lines():
        warnings.append((f"{sentence}.", "Check that the LoRA is for this model."))
        record.append(f"{sentence}: {', '.join(keys)}")
    state = "planned" if result.dry_run else "written"
    panel = {"title": result.title(name), "lines": result.contents(), "warnings": warnings, "record": record}
    return _output(request, name, str(result), state=state, file=name, **panel)


def _execute(request: ConvertRequest, is_calibrating: bool, wait_for_runs: int) -> io.NodeOutput:
    """A workflow that calibrates is run many times, and neither too few runs nor further ones may fail it."""
    from ..convert.record import MadeDifferently

    name, calibration = request.destination()[1], request.calibration()
    runs = calibrate.runs_in(calibration) if calibration and is_calibrating else None
    if runs and runs < wait_for_runs and not request.widgets.get("dry_run"):
        title = f"Waiting until the calibration has {wait_for_runs} runs."
        report = f"{title} It has {runs}."
        return _output(request, ExecutionBlocker(None), report, state="waiting", title=title)
    _refuse_to_discard_calibration(request)
    try:
        return _finished(request, name, _convert(request))
    except MadeDifferently as refusal:
        if not (runs and refusal.only_by_calibration):
            raise
        if refusal.runs:
            title = f"Kept {name}, which is tuned to {runs_text(refusal.runs)}. The calibration has changed since."
        else:
            title = f"Kept {name}, which was made without a calibration."
        report = f"{title} To convert again, turn on overwrite."
        return _output(request, name, report, state="kept", file=name, title=title)


class Convert(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantLoaderConvert",
            display_name="Convert to FP8/NVFP4",
            search_aliases=["quantize model", *FORMAT_ALIASES],
            category=CATEGORY,
            description="Writes a smaller copy of a model to the output folder, where the loader nodes will list it.",
            inputs=_inputs(),
            outputs=[
                io.String.Output(display_name="file_name", tooltip="The new file's name, as the loaders list it."),
                io.String.Output(display_name="report", tooltip="Its sizes, how it was made, and any warnings."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **widgets: Any) -> str | float:
        """Changes with any file that is read or written. NaN always runs the node, which repeats no finished work."""
        if any(widgets.get(name, "") is None for name in _NAMING_FILES):  # It comes through a link.
            return math.nan
        request = ConvertRequest(widgets)
        try:
            calibration, destination = request.calibration(), request.destination()[0]
            models = folders.fingerprints([request.source(), *(path for path, _ in request.loras())])
        except (ValueError, OSError):  # `execute` reports it.
            return math.nan
        return repr((models, calibration and FileStamp.at(calibration), folders.state_of(destination)))

    @classmethod
    def execute(cls, after: Any = None, wait_for_runs: int = _WAIT_FOR_RUNS, **widgets: Any) -> io.NodeOutput:
        with errors_without_flags():
            return _execute(ConvertRequest(widgets), after is not None, wait_for_runs)


NODES = [Convert]
