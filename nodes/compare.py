"""Comparing two renders."""

from typing import Any

from comfy_api.latest import io

from .widgets import CATEGORY

_IDENTICAL_PSNR = 100.0  # The FLOAT output's stand-in for infinity, which JSON cannot carry.


class Compare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantLoaderCompare",
            display_name="Compare FP8/NVFP4 Results",
            category=CATEGORY,
            description="Measures how far two renders of the same seed are apart, frame by frame, and shows where.",
            inputs=[
                io.Image.Input("reference", tooltip="The frames from the model that you trust."),
                io.Image.Input("images", tooltip="The frames from the other model, with the same seed and size."),
                io.Float.Input(
                    "amplify",
                    default=8.0,
                    min=1.0,
                    max=255.0,
                    step=1.0,
                    optional=True,
                    tooltip="How much to brighten the difference picture.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="difference"),
                io.String.Output(display_name="report"),
                io.Float.Output(display_name="psnr"),
                io.Float.Output(display_name="correlation"),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, reference: Any, images: Any, amplify: float = 8.0) -> io.NodeOutput:
        from ..convert import compare_frames

        result = compare_frames(reference, images, amplify)
        psnr, report = min(result.mean_psnr, _IDENTICAL_PSNR), str(result)
        return io.NodeOutput(result.difference, report, psnr, result.mean_correlation, ui={"text": [report]})
