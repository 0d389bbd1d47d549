"""The option widgets that the nodes share, and what each of their values does.

Their order is part of saved workflows: add new ones at the end.
"""

from collections.abc import Iterable
from typing import Any

from comfy_api.latest import io

from ..hosts.comfyui.execution import model_device
from ..loaders.options import CHOICES, Options
from ..loaders.quantize_formats import FORMAT_NOTES, W6A8

CATEGORY = "quantloader"
FORMAT_ALIASES = ("INT8", "W4A8", "MXFP8")  # For the node search: formats that the nodes' names leave out.

_ACTIVATION_NOTES = {
    "auto": "The right choice on every GPU: fast, and as close as the kernel allows. No value changes the size.",
    "per-token": "A scale for each token, as auto has. Only NVFP4 on an RTX 50 differs, and is a little slower.",
    "per-tensor": "One scale for a whole input. Coarser, and it rules out the INT8 kernel, so it is often slower.",
    "static": "The file's fixed scale, as in ComfyUI's own loader. It can clip strong signals, and rules out INT8.",
}


def format_tooltip(formats: Iterable[str]) -> str:
    return "\n".join(f"{name}: {FORMAT_NOTES[name]}" for name in formats)


def format_advice() -> str:
    """Which format to pick on the GPU that ComfyUI uses, of those that run fast with what is installed."""
    from ..loaders.quantize.integer import kitchen_runs
    from ..ops.devices import identify, indexed

    gpu = identify(indexed(model_device()))
    has_fast_int8 = gpu.prefers_int8 and gpu.kitchen_cuda
    if not (has_fast_int8 or gpu.family):
        return f"On {gpu.name}, quantizing mainly saves memory: pick fp8-tensor, or nvfp4 if memory is short."
    closest = "int8-convrot" if has_fast_int8 else "fp8-tensor"
    if gpu.family.startswith("blackwell"):
        smaller = "nvfp4 for the most speed"
    elif not has_fast_int8:
        smaller = "else nvfp4, which is slower"
    elif kitchen_runs(W6A8):
        smaller = "else w6a8 or w4a8"
    else:
        smaller = "else w4a8"
    return f"On this {gpu.name}, pick {closest} if it fits, or {smaller}."


def option_notes(options: Options) -> list[str]:
    """For a loader's panel: a line on each of these two options that is not at its default."""
    notes = []
    if options.quantize in FORMAT_NOTES:
        notes.append(f"{options.quantize}: {FORMAT_NOTES[options.quantize]}")
        if options.matmul == "exact":
            notes.append("With matmul on exact, no format is faster than 16 bits: quantizing only saves memory.")
        else:
            notes.append(format_advice())
    if options.activations != "auto":
        notes.append(f"{options.activations}: {_ACTIVATION_NOTES[options.activations]} On any GPU, auto is best.")
    return notes


def option_inputs(**defaults: str) -> list[Any]:
    tooltips = {
        "matmul": "auto: the fastest kernel that stays close to exact, which may round the weights again to INT8. "
        "exact: slower, but adds no error to the file's own. fast: also kernels that lose more, where those are the "
        "only fast ones, and layers that the file marks as full-precision.",
        "activations": "How the fast kernels scale what flows through the model.\n"
        + "\n".join(f"{name}: {note}" for name, note in _ACTIVATION_NOTES.items()),
        "lora_mode": "side-branch: LoRAs keep their full effect, for a few percent of speed. merge: no extra work per "
        "step, but rounding buries much of a LoRA in noise, above all in NVFP4.",
        "dialect": "Which tool wrote the file. Change it only if the node says that it cannot tell. A wrong choice "
        "gives noise.",
        "quantize": "Shrinks the model while it loads. The file on disk stays as it is.\n"
        "none: Runs the file in its own format.\n" + format_tooltip(CHOICES["quantize"][1:]),
    }
    return [
        io.Combo.Input(
            name,
            options=list(CHOICES[name]),
            default=getattr(Options.from_inputs(defaults), name),
            tooltip=tooltip,
            optional=True,
            advanced=name not in ("matmul", "quantize"),
        )
        for name, tooltip in tooltips.items()
    ]


def spare_layers_input() -> Any:
    return io.Combo.Input(
        "spare_layers",
        options=list(CHOICES["spare_layers"]),
        default=Options().spare_layers,
        optional=True,
        advanced=True,
        tooltip="For a file with layers that the model has no place for. refuse: stop, and name the layer. leave-out: "
        "run without them, as ComfyUI's own loader does. The result may then be poor.",
    )


def precise_steps_input() -> Any:
    """For loaders of diffusion models."""
    return io.Float.Input(
        "precise_steps",
        default=Options().precise_steps,
        min=0.0,
        max=1.0,
        step=0.05,
        round=0.01,
        optional=True,
        advanced=True,
        tooltip="For NVFP4 on an RTX 50: the share of the first steps that run slower and more precisely, since "
        "they decide the picture. It is rounded down to whole steps, so use 0.25 for the first of four. 0 is fastest.",
    )
