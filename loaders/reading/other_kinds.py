"""Safetensors files that are for another loader."""

import re

from ..errors import CheckpointError
from .stored import StoredFile, StoredLayer

_ADAPTER = re.compile(
    r"[._](lora\d?[._](up|down|mid|A|B)|lora_linear_layer|lokr_[wt]\d\w*|hada_[wt]\d\w*|oft_blocks|diff(_[bm])?"
    r"|dora_scale|lora_magnitude_vector)(\.|$)"
)
_LORA = (
    "It is a LoRA, not a model.",
    'Move it to the loras folder, and add it with "Load LoRA" or, in a wrapper graph, "WanVideo Lora Select".',
)
_NUNCHAKU = ("It is a Nunchaku (SVDQuant) model.", "Load it with the Nunchaku DiT loader from ComfyUI-nunchaku.")
_BITSANDBYTES = (
    "It is a bitsandbytes (NF4, FP4 or int8) model.",
    'Load it with "CheckpointLoaderNF4" from ComfyUI_bitsandbytes_NF4, or use an FP8 or NVFP4 version.',
)
_GPTQ = ("It is a GPTQ or AWQ model.", "Load it with transformers, or use an FP8 or NVFP4 version.")
_QUANTO = (
    "It is in one of optimum-quanto's packed integer formats.",
    "Load it with optimum-quanto, or use an FP8 or NVFP4 version.",
)
_KIND_BY_SUFFIX = {
    **dict.fromkeys(("wscales", "wcscales", "wtscale", "wzeros", "smooth_factor"), _NUNCHAKU),
    **dict.fromkeys(("bitsandbytes__nf4", "bitsandbytes__fp4", "quant_map", "SCB"), _BITSANDBYTES),
    "qzeros": _GPTQ,
    "qweight": _GPTQ,
    "_data": _QUANTO,
}


def refuse_other_kinds(source: StoredFile, layers: dict[str, StoredLayer]) -> None:
    files = source.files
    suffixes = {name for layer in layers.values() if not layer.format for name in layer.parts}
    if "qweight" in suffixes and "nunchaku" in files.metadata.get("model_class", "").lower():
        raise CheckpointError(files.path, *_NUNCHAKU)
    for name, kind in _KIND_BY_SUFFIX.items():
        if name in suffixes:
            raise CheckpointError(files.path, *kind)
    # A model with adapters built in has a weight for each pair of them, and others besides.
    matrices = [key for key, entry in files.entries.items() if len(entry.shape) >= 2]
    adapters = sum(1 for key in matrices if _ADAPTER.search(key))
    if adapters > 2 * (len(matrices) - adapters):
        raise CheckpointError(files.path, *_LORA)
