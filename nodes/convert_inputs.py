"""The Convert node's inputs. Their order is part of saved workflows: add new ones at the end."""

from typing import Any

import folder_paths
from comfy_api.latest import io

from ..convert.recipe import FORMATS, MIXED_WITH
from ..loaders.options import DIALECT_CHOICES
from . import folders

NO_LORA = "none"
LORA_SLOTS = (1, 2, 3)
MOST_GIGABYTES = 10000.0
FORMAT_NOTES = {
    "nvfp4": "The smallest, about a third of 16 bits, and the fastest on RTX 50 cards.",
    "mixed": "NVFP4, with 8 bits for the layers that matter most.",
    "fp8-tensor": "Half the size of 16 bits, and the most widely read.",
    "int8-convrot": "Half the size of 16 bits, for cards without FP8, such as RTX 30.",
    "mxfp8": "FP8 with a scale for every 32 weights, which RTX 50 cards run natively.",
    "fp8-channel": "FP8 with a scale for each row, for models whose rows differ widely.",
    "fp8-block": "The most faithful FP8, in Musubi Tuner's layout.",
    "fp8w8a8-pt": "As fp8-tensor, but it scales weights and inputs the way vLLM does, to match its results.",
    "vllm-fp8w8a8-pt": "Another name for fp8w8a8-pt, which scales the way vLLM does.",
    "bf16": "Back to 16 bits. What quantizing lost does not return.",
    "same": "Keeps each layer's format, and only repacks the file or merges LoRAs.",
}


def _rare(kind: Any, name: str, tooltip: str, **settings: Any) -> Any:
    return kind.Input(name, tooltip=tooltip, optional=True, advanced=True, **settings)


def _lora_inputs(slot: int) -> list[Any]:
    shared = {"optional": True, "advanced": slot > 1}
    names = [NO_LORA, *folder_paths.get_filename_list("loras")]
    tooltip = "A LoRA to bake into the new file."
    return [
        io.Combo.Input(f"lora_{slot}", options=names, default=NO_LORA, tooltip=tooltip, **shared),
        io.Float.Input(
            f"strength_{slot}", default=1.0, min=-100.0, max=100.0, step=0.01, tooltip="That LoRA's strength.", **shared
        ),
    ]


def convert_inputs() -> list[Any]:
    return [
        io.Combo.Input(
            "model_name",
            options=folders.model_names(),
            tooltip="The model to convert. A 16-bit file gives the best result. It is never changed.",
        ),
        io.Combo.Input(
            "format",
            options=list(FORMATS),
            default="nvfp4",
            tooltip="\n".join(f"{name}: {FORMAT_NOTES[name]}" for name in FORMATS),
        ),
        io.String.Input(
            "output_name", default="", tooltip="The new file's name. Empty: the model's name and the format."
        ),
        io.Float.Input(
            "target_size_gb",
            default=0.0,
            min=0.0,
            max=MOST_GIGABYTES,
            step=0.001,  # Some front ends round a typed value to the step.
            round=False,
            optional=True,
            tooltip="For mixed: the largest size that the file may have. 0 gives FP8 to a third of the model.",
        ),
        io.String.Input(
            "calibration",
            default="",
            optional=True,
            tooltip="For better quality, link the Calibrate node here, or pick one from the list below.",
        ),
        io.Latent.Input(
            "after", optional=True, tooltip="Link the sampler that calibrates, so that converting waits for it."
        ),
        *(widget for slot in LORA_SLOTS for widget in _lora_inputs(slot)),
        _rare(io.String, "keep", "Layers to leave in 16 bits: parts of names, between commas.", default=""),
        _rare(io.String, "include", "Layers to quantize although they would be left alone.", default=""),
        _rare(io.Boolean, "search", "Search for the best scales. Off is faster, but noisier.", default=True),
        _rare(io.Int, "block_size", "For fp8-block: weights per scale.", default=64, min=2, max=4096),
        _rare(io.Boolean, "for_stock", "Only write a file that ComfyUI's own loader reads.", default=False),
        _rare(io.Combo, "dialect", "Which tool wrote the model.", options=list(DIALECT_CHOICES), default="auto"),
        _rare(io.Boolean, "overwrite", "Replace a file that already has this name.", default=False),
        _rare(
            io.String,
            "layer_formats",
            "Another format for some layers, between commas: attn=fp8-tensor, blocks.0.=bf16",
            default="",
        ),
        _rare(
            io.Combo,
            "mixed_with",
            "For mixed: the format of the layers that get more than NVFP4.",
            options=list(MIXED_WITH),
            default=MIXED_WITH[0],
        ),
        io.Boolean.Input("dry_run", default=False, optional=True, tooltip="Only say how large the file would be."),
        io.Int.Input(
            "wait_for_runs",
            default=3,
            min=1,
            max=10000,
            optional=True,
            tooltip="While a sampler is linked to after: convert only once the calibration has this many runs.",
        ),
    ]
