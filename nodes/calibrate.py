"""Recording a calibration for the converter."""

from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

from . import folders
from .widgets import CATEGORY


class Calibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantLoaderCalibrate",
            display_name="Calibrate FP8/NVFP4",
            category=CATEGORY,
            description="Watches the model while you sample as usual, so that Convert to FP8/NVFP4 can stay much "
            "closer to the original at the same size. Your pictures do not change.",
            inputs=[
                io.Model.Input("model", tooltip="The model that you will convert, from any loader, after its LoRAs."),
                io.String.Input(
                    "filename_prefix",
                    default="calibration/model",
                    optional=True,
                    tooltip="Where in the output folder the statistics go. Each sampling run adds to the same file.",
                ),
                io.Boolean.Input(
                    "rank_layers",
                    default=True,
                    optional=True,
                    tooltip="Also measure which layers deserve FP8 in the mixed format. It runs the model about 20 "
                    "more times in each sampling run. Turn it off for other formats.",
                ),
            ],
            outputs=[io.Model.Output(), io.String.Output(display_name="calibration")],
        )

    @classmethod
    def execute(cls, model: Any, **widgets: Any) -> io.NodeOutput:
        from ..loaders.hosts.comfyui.calibration import calibrating

        return calibrated(calibrating, model, **widgets)


def calibrated(
    calibrating: Callable[..., Any], model: Any, filename_prefix: str = "calibration/model", rank_layers: bool = True
) -> io.NodeOutput:
    """The outputs of a Calibrate node, given its host's way to watch a model."""
    from ..convert import Calibrator, save_calibration

    name, calibrator = folders.unused_name(filename_prefix), Calibrator()

    def save() -> None:
        save_calibration(calibrator.statistics(), folders.in_output(name))

    save()  # Takes the name, before another Calibrate node can.
    return io.NodeOutput(calibrating(model, calibrator, rank_layers, save), name)
