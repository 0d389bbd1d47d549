"""Comparing two renders."""

import math
from typing import Any

from comfy_api.latest import io, ui

from .runs import files_of_this_run
from .widgets import CATEGORY

_IDENTICAL_PSNR = 100.0  # The FLOAT output's stand-in for infinity, which JSON cannot carry.
_KINDS = [io.Image, io.Latent]


def _samples(latent: dict[str, Any]) -> Any:
    """Of a video with sound, the video."""
    return getattr(latent["samples"], "tensors", [latent["samples"]])[0]


class Compare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantLoaderCompare",
            display_name="Compare FP8/NVFP4 Results",
            category=CATEGORY,
            description="Measures how far two renders of the same seed are apart, frame by frame, and shows where.",
            inputs=[
                io.MultiType.Input(
                    "reference", _KINDS, tooltip="The frames or the latent from the model that you trust."
                ),
                io.MultiType.Input(
                    "images", _KINDS, tooltip="The same from the other model, with the same seed and size."
                ),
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
                io.Image.Output(display_name="difference", tooltip="Each frame, bright where the renders differ."),
                io.String.Output(display_name="report", tooltip="The figures for every frame, as text."),
                io.Float.Output(
                    display_name="psnr", tooltip="Over all frames, in dB. Higher is closer; identical is 100."
                ),
                io.Float.Output(display_name="correlation", tooltip="The mean over the frames. 1 is the same picture."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, reference: Any, images: Any, amplify: float = 8.0) -> io.NodeOutput:
        from ..convert import compare_frames, compare_latents

        are_latents = isinstance(reference, dict)
        if are_latents != isinstance(images, dict):
            raise ValueError("One input is a latent, and the other is frames. Link two latents, or decode both.")
        if are_latents:
            result = compare_latents(_samples(reference), _samples(images), amplify)
        else:
            result = compare_frames(reference, images, amplify)
        panel = {
            "summary": result.summary(),
            "psnr": [None if value == math.inf else value for value in result.psnr],
            "pictures": ui.PreviewImage(result.difference).values,
            "amplify": amplify,
            "latents": are_latents,
        }
        psnr, report = min(result.mean_psnr, _IDENTICAL_PSNR), str(result)
        shown = {"text": [report], "panel": [panel], "files": files_of_this_run()}
        return io.NodeOutput(result.difference, report, psnr, result.mean_correlation, ui=shown)


NODES = [Compare]
