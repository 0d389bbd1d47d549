"""A node that looks into a file without loading it. The browser draws its map and table."""

from typing import Any

from comfy_api.latest import io

from ..loaders.options import Options
from . import folders
from .reports import INSPECTOR, file_report, inspector_path
from .widgets import CATEGORY, FORMAT_ALIASES, option_inputs


class Inspect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = [f"{folder}/{name}" for folder in folders.MODEL_FOLDERS for name in folders.list_files(folder)]
        return io.Schema(
            node_id=INSPECTOR,
            display_name="Inspect FP8/NVFP4 Checkpoint",
            search_aliases=["GGUF", *FORMAT_ALIASES],
            category=CATEGORY,
            description="Shows each layer's format, and the kernel that it gets on this machine, without loading it.",
            inputs=[
                io.Combo.Input(
                    "file",
                    options=files,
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
        if file is None:  # It comes through a link, so it is not known yet.
            return float("nan")
        return folders.fingerprints([inspector_path(file)])

    @classmethod
    def execute(cls, file: str, list_layers: bool = False, **options: Any) -> io.NodeOutput:
        report, _ = file_report(inspector_path(file), Options(**options))
        return io.NodeOutput(report.text(layers=list_layers))


NODES = [Inspect]
