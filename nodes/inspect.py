"""A node that looks into a file without loading it. The browser draws its map and table."""

from typing import Any

from comfy_api.latest import io

from ..loaders.options import Options
from .previews import INSPECTOR, file_report, inspector_files, inspector_path
from .widgets import CATEGORY, option_inputs


class Inspect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=INSPECTOR,
            display_name="Inspect FP8/NVFP4 Checkpoint",
            category=CATEGORY,
            description="Shows each layer's format, and the kernel that it gets on this machine, without loading it.",
            inputs=[
                io.Combo.Input(
                    "file",
                    options=inspector_files(),
                    tooltip="A file from the diffusion_models, text_encoders or checkpoints folder.",
                ),
                io.Boolean.Input(
                    "list_layers",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Adds one line for each layer to the text that this node outputs.",
                ),
                *(option for option in option_inputs() if option.id != "lora_mode"),
            ],
            outputs=[io.String.Output(display_name="report", tooltip="The report as text, to save or to share.")],
        )

    @classmethod
    def fingerprint_inputs(cls, file: str | None = None, **_: object) -> object:
        from ..loaders.files.shards import fingerprint

        if file is None:  # It comes through a link, so it is not known yet.
            return float("nan")
        return fingerprint(inspector_path(file))

    @classmethod
    def execute(cls, file: str, list_layers: bool = False, **options: Any) -> io.NodeOutput:
        report, _ = file_report(inspector_path(file), Options(**options))
        return io.NodeOutput(report.text(layers=list_layers))


NODES = [Inspect]
