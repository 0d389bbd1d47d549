"""The formats that a model can be quantized to, each with a line for its tooltip. Imports nothing."""

MIXED = "mixed"
PER_PART = "fp8w8a8-pt"
INT8, W6A8, W4A8 = "int8-convrot", "w6a8", "w4a8"
EXPANDED = "bf16"
AS_IS = "same"  # Each layer keeps its format, to change only a file's dialect or to merge LoRAs.

FORMAT_NOTES = {
    "fp8-tensor": "Half the size, a close picture. Fast in stock ComfyUI on RTX 40 and 50, and the most widely read.",
    "fp8-channel": "Half the size, as fp8-tensor but with a scale for each row. For diffusers, not stock ComfyUI.",
    "fp8-block": "Half the size, the closest FP8, in Musubi Tuner's layout. Stock ComfyUI cannot open it.",
    "mxfp8": "Half the size, as close as fp8-tensor. Fast in stock ComfyUI on RTX 50 only.",
    "nvfp4": "28% of the size; details change unless calibrated. The fastest on RTX 50; stock is slow on others.",
    MIXED: "About 35% of the size: nvfp4, with 8 bits for the layers that matter most. For RTX 50, or to meet a size.",
    PER_PART: "Half the size, as fp8-tensor but scaled as vLLM does. Pick it only to match vLLM's results.",
    INT8: "Half the size, a close picture. Fast on RTX 30, 40 and 50, also in stock ComfyUI. Pick it if it fits.",
    W6A8: "41% of the size, about as close as FP8. Fast on RTX 30, 40 and 50. Needs ComfyUI 0.38 or newer.",
    W4A8: "28% of the size; details change unless calibrated. Fast on RTX 30, 40 and 50, also in stock ComfyUI.",
    EXPANDED: "Back to 16 bits. What quantizing lost does not return.",
    AS_IS: "Keeps each layer's format, and only repacks the file or merges LoRAs.",
}
ON_LOAD = tuple(name for name in FORMAT_NOTES if name not in (EXPANDED, AS_IS))

# By what `mixed` is mixed with: the format of most layers, and of those that matter most.
MIXES = {"fp8-tensor": ("nvfp4", "fp8-tensor"), INT8: ("nvfp4", INT8), W4A8: (W4A8, INT8), W6A8: (W6A8, INT8)}
DEFAULT_MIX = "fp8-tensor"


def full_name(format: str) -> str:
    """Resolves the second name that the API and stored recipes may give a format. No list of choices shows it."""
    return PER_PART if format == "vllm-fp8w8a8-pt" else format
