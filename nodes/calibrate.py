"""Recording a calibration for the converter, in native and in WanVideoWrapper graphs."""

from types import ModuleType
from typing import Any

from comfy_api.latest import io

from . import calibrations, folders
from .widgets import CATEGORY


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
                default=calibrations.DEFAULT_NAME,
                optional=True,
                tooltip="The calibration's name in the output folder. Every run of this model adds to it, in any "
                "workflow, until you reset it. Another model gets the next number.",
            ),
            io.Boolean.Input(
                "rank_layers",
                default=True,
                optional=True,
                tooltip="Also measure which layers deserve FP8 in the mixed format. It runs the model about 20 "
                "more times in each sampling run. Turn it off for other formats.",
            ),
        ],
        outputs=[
            model.Output(display_name="model", tooltip="Sample with this. Each finished run adds to the calibration."),
            io.String.Output(display_name="calibration", tooltip="The calibration's name, for Convert to FP8/NVFP4."),
        ],
    )


def _watched(
    host: ModuleType, model: Any, filename_prefix: str = calibrations.DEFAULT_NAME, rank_layers: bool = True
) -> io.NodeOutput:
    from ..convert.calibration.recorder import GrowingCalibrator

    path = calibrations.file_to_grow(filename_prefix, host.model_tensors(model))
    calibrator, name = GrowingCalibrator(path), calibrations.name_of(path)
    watched = host.calibrating(model, calibrator, rank_layers, calibrator.save_run)
    return io.NodeOutput(watched, name + folders.SUFFIX, ui={"calibration": [name]})


class _RunsAgainAfterReset(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str | None = calibrations.DEFAULT_NAME, **_: Any) -> int:
        return calibrations.times_reset(filename_prefix)


class Calibrate(_RunsAgainAfterReset):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("QuantLoaderCalibrate", "Calibrate FP8/NVFP4", io.Model)

    @classmethod
    def execute(cls, model: Any, **widgets: Any) -> io.NodeOutput:
        from ..hosts.comfyui import calibration

        return _watched(calibration, model, **widgets)


class WanVideoCalibrate(_RunsAgainAfterReset):
    @classmethod
    def define_schema(cls) -> io.Schema:
        display_name = "Calibrate FP8/NVFP4 (WanVideoWrapper)"
        return _schema("QuantLoaderWanVideoCalibrate", display_name, io.Custom("WANVIDEOMODEL"))

    @classmethod
    def execute(cls, model: Any, **widgets: Any) -> io.NodeOutput:
        from ..hosts.wanvideo import calibration

        return _watched(calibration, model, **widgets)
