"""The option widgets that every loader shares. Their order is part of saved workflows: add new ones at the end."""

from typing import Any

from comfy_api.latest import io

from ..loaders.options import CHOICES, Options

CATEGORY = "quantloader"

_TOOLTIPS = {
    "matmul": "auto: the fastest kernel that your card and the file allow. exact: slower, but adds no error to the "
    "file's own. fast: also uses kernels that trade a little more quality for speed, which helps most on RTX 30 cards.",
    "activations": "How the fast kernels scale what flows through the model. Leave it on auto. static imitates "
    "ComfyUI's own loader, and can clip strong signals.",
    "lora_mode": "side-branch: LoRAs keep their full effect, for a few percent of speed. merge: no extra work per "
    "step, but rounding buries much of a LoRA in noise, above all in NVFP4.",
    "dialect": "Which tool wrote the file. Change it only if the node says that it cannot tell. A wrong choice "
    "gives noise.",
    "quantize": "Shrink a 16-bit or FP8 file to this format while it loads. The file on disk stays as it is.",
}


def option_inputs(**defaults: str) -> list[Any]:
    return [
        io.Combo.Input(
            name,
            options=list(CHOICES[name]),
            default=getattr(Options.from_inputs(defaults), name),
            tooltip=tooltip,
            optional=True,
            advanced=name not in ("matmul", "quantize"),
        )
        for name, tooltip in _TOOLTIPS.items()
    ]


def precise_steps_input() -> Any:
    """For loaders of diffusion models, after all their other widgets."""
    return io.Float.Input(
        "precise_steps",
        default=Options().precise_steps,
        min=0.0,
        max=1.0,
        step=0.05,
        round=0.01,
        optional=True,
        advanced=True,
        tooltip="For NVFP4 on RTX 50 cards: the share of the first steps that run slower and more precisely, since "
        "they decide the picture. It is rounded down to whole steps, so use 0.25 for the first of four. 0 is fastest.",
    )
