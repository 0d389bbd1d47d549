"""The option widgets that the nodes share, and what each of their values does.

Their order is part of saved workflows: add new ones at the end.
"""

from collections.abc import Iterable
from typing import Any

from comfy_api.latest import io

from ..hosts.comfyui.devices import model_device
from ..loaders.options import CHOICES, Options

CATEGORY = "quantloader"
FORMAT_ALIASES = ("INT8", "W4A8", "MXFP8")  # For the node search: formats that the nodes' names leave out.

# The dropdowns offer these and no others. Sizes are shares of the 16-bit file's.
FORMAT_NOTES = {
    "none": "Runs the file as it is.",
    "int8-convrot": "Half the size, the closest picture, and fast on RTX 30, 40 and 50.",
    "fp8-tensor": "Half the size, a close picture, and the most widely read. Fast on RTX 30 and newer.",
    "fp8-channel": "As fp8-tensor, a little closer where a layer's rows differ widely. Only this pack reads it.",
    "fp8-block": "Half the size, and the closest FP8, in Musubi Tuner's layout. ComfyUI's own loader cannot read it.",
    "mxfp8": "Half the size, a close picture, with a GEMM of its own on RTX 50.",
    "fp8w8a8-pt": "As fp8-tensor, but scaled the way vLLM does. Pick it only to match vLLM's results.",
    "w6a8": "Two fifths of the size, a picture near FP8's, and fast on RTX 30, 40 and 50. Needs a recent ComfyUI.",
    "w4a8": "Under a third of the size, a visibly different picture, and fast on RTX 30, 40 and 50.",
    "nvfp4": "Under a third of the size, a visibly different picture, and the fastest on RTX 50.",
    "mixed": "Between a third and half the size: 4 bits, with 8 for the layers that matter most to the picture.",
    "bf16": "Back to 16 bits. What quantizing lost does not return.",
    "same": "Keeps each layer's format, and only repacks the file or merges LoRAs.",
}
_ACTIVATION_NOTES = {
    "auto": "The right choice on every GPU: fast, and as close as the kernel allows. No value changes the size.",
    "per-token": "A scale for each token. The closest picture, and what auto picks where it can.",
    "per-tensor": "One scale for a whole input. Coarser, and it rules out the INT8 kernel, so it is often slower.",
    "static": "The file's fixed scale, as in ComfyUI's own loader. It can clip strong signals, and rules out INT8.",
}


def format_tooltip(formats: Iterable[str]) -> str:
    return "\n".join(f"{name}: {FORMAT_NOTES[name]}" for name in formats)


def format_advice() -> str:
    """Which format to pick on the GPU that ComfyUI uses."""
    from ..ops.devices import identify, indexed

    gpu = identify(indexed(model_device()))
    if gpu.family.startswith("blackwell"):
        return f"On this {gpu.name}, pick int8-convrot for the picture, or nvfp4 for size and speed."
    if gpu.family in ("hopper", "amd"):
        return f"On this {gpu.name}, pick fp8-tensor, or nvfp4 if memory is short."
    if gpu.capability >= (7, 5):
        return f"On this {gpu.name}, pick int8-convrot, or w4a8 if memory is short."
    return f"On {gpu.name}, quantizing saves memory but no time: pick fp8-tensor, or nvfp4 if memory is short."


def option_notes(options: Options) -> list[str]:
    """For a loader's panel: a line on each of these two options that is not at its default."""
    notes = []
    if options.quantize != "none" and options.quantize in FORMAT_NOTES:
        notes.append(f"{options.quantize}: {FORMAT_NOTES[options.quantize]} {format_advice()}")
    if options.activations != "auto":
        notes.append(f"{options.activations}: {_ACTIVATION_NOTES[options.activations]} On any GPU, auto is best.")
    return notes


def option_inputs(**defaults: str) -> list[Any]:
    choices = CHOICES | {"quantize": [name for name in CHOICES["quantize"] if name in FORMAT_NOTES]}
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
        + format_tooltip(choices["quantize"]),
    }
    return [
        io.Combo.Input(
            name,
            options=list(choices[name]),
            default=getattr(Options.from_inputs(defaults), name),
            tooltip=tooltip,
            optional=True,
            advanced=name not in ("matmul", "quantize"),
        )
        for name, tooltip in tooltips.items()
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
        tooltip="For NVFP4 on an RTX 50: the share of the first steps that run slower and more precisely, since "
        "they decide the picture. It is rounded down to whole steps, so use 0.25 for the first of four. 0 is fastest.",
    )
