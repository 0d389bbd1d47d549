"""Converting a model to a new file."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..loaders.errors import printable
from ..loaders.files.stamps import FileStamp
from . import calibrations, folders
from .calibrate import Calibrate
from .compare import Compare
from .convert_inputs import convert_inputs
from .convert_request import ConvertRequest
from .widgets import CATEGORY
from .wording import for_panel, without_flags, worded_for_nodes

if TYPE_CHECKING:
    from ..convert import ConversionResult

_NAMING_FILES = ("model_name", "format", "output_name", "calibration", "lora_1", "lora_2", "lora_3")


def _output(request: ConvertRequest, file_name: Any, report: str, **panel: Any) -> io.NodeOutput:
    report, panel["calibration"] = without_flags(report), request.widgets.get("calibration") or None
    return io.NodeOutput(file_name, report, ui={"text": [report], "panel": [for_panel(panel)]})


def _runs(count: object) -> str:
    return "1 run" if count == 1 else f"{count} runs"


def _converted(request: ConvertRequest) -> ConversionResult:
    from ..convert import convert
    from ..hosts.comfyui.devices import quantizing_device
    from ..hosts.comfyui.lora_merging import merge_as_comfyui
    from ..hosts.comfyui.progress import progress_bar
    from ..loaders.checkpoint import Notice

    result = convert(
        request.source(),
        request.destination()[0],
        request.format,
        device=quantizing_device(),
        progress=progress_bar(),
        allow_unmatched=True,
        host_merger=merge_as_comfyui,
        reuse=True,
        **request.options(),
    )
    result = replace(result, warnings=[*result.warnings, *(Notice(*words) for words in request.ignored_target())])
    logging.info("quantloader: %s", result)
    for lora, keys in result.unmatched_keys.items():  # The report shows only the first.
        logging.info("quantloader: These keys of %s matched nothing: %s", lora, printable(", ".join(keys)))
    return result


def _finished(request: ConvertRequest, name: str, result: ConversionResult) -> io.NodeOutput:
    warnings = [(notice.message, notice.remedy) for notice in result.warnings]
    assert result.provenance is not None
    *record, stock_verdict = result.provenance.lines()
    for sentence, keys in result.unmatched_lines():
        warnings.append((f"{sentence}.", "Check that the LoRA is for this model."))
        record.append(f"{sentence}: {', '.join(keys)}")
    lines = result.contents()
    if runs := result.provenance.record.get("calibration_runs"):
        lines.append(f"Tuned to {_runs(runs)}.")
    lines.append(stock_verdict)
    state = "planned" if result.dry_run else "written"
    panel = {"title": result.title(name), "lines": lines, "warnings": warnings, "record": record}
    return _output(request, name, str(result), state=state, file=name, **panel)


def _execute(request: ConvertRequest, is_calibrating: bool, wait_for_runs: int) -> io.NodeOutput:
    """A workflow that calibrates is run many times, and neither too few runs nor further ones may fail it."""
    from ..convert.record import MadeDifferently

    name, calibration = request.destination()[1], request.calibration()
    runs = calibrations.runs_in(calibration) if calibration and is_calibrating else None
    if runs and runs < wait_for_runs and not request.widgets.get("dry_run"):
        title = f"Waiting until the calibration has {wait_for_runs} runs."
        report = f"{title} It has {runs}."
        return _output(request, ExecutionBlocker(None), report, state="waiting", title=title)
    try:
        return _finished(request, name, _converted(request))
    except MadeDifferently as refusal:
        if not (runs and refusal.only_by_calibration):
            raise
        if refusal.runs:
            title = f"Kept {name}, which is tuned to {_runs(refusal.runs)}. The calibration has changed since."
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
            category=CATEGORY,
            description="Writes a smaller copy of a model to the output folder, where the loader nodes will list it.",
            inputs=convert_inputs(),
            outputs=[
                io.String.Output(display_name="file_name", tooltip="The new file's name, as the loaders list it."),
                io.String.Output(display_name="report", tooltip="Its sizes, how it was made, and any warnings."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **widgets: Any) -> str | float:
        """Changes with any file that is read or written. NaN always runs the node, which repeats no finished work."""
        from ..loaders.files.shards import fingerprint

        if any(widgets.get(name, "") is None for name in _NAMING_FILES):  # It comes through a link.
            return math.nan
        request = ConvertRequest(widgets)
        try:
            calibration, destination = request.calibration(), request.destination()[0]
            models = [fingerprint(path) for path in (request.source(), *(path for path, _ in request.loras()))]
        except (ValueError, OSError):  # `execute` reports it.
            return math.nan
        return repr((models, calibration and FileStamp.at(calibration), folders.state_of(destination)))

    @classmethod
    def execute(cls, after: Any = None, wait_for_runs: int = 1, **widgets: Any) -> io.NodeOutput:
        """A prompt from before `wait_for_runs` existed lacks it, and converts at once as it did."""
        with worded_for_nodes():
            return _execute(ConvertRequest(widgets), after is not None, wait_for_runs)


NODES = [Convert, Calibrate, Compare]
