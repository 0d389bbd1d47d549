"""The words that only NVIDIA ModelOpt writes. Its layers have ComfyUI's key names, so several dialects read them."""

from ...ops.formats import NVFP4
from ..stored.layer import ANY_FORMAT

FP8_LABELS = ("fp8", "fp8_per_channel_per_token", "fp8_pc_pt", "fp8_pb_wo", "fp8_pb_real")
GROUPED_LABELS = {
    **dict.fromkeys(("nvfp4_awq", "nvfp4_svd", "nvfp4_svdquant", "w4a16_nvfp4"), NVFP4.name),
    "mixed_precision": ANY_FORMAT,
}
LABELS = {*FP8_LABELS, *GROUPED_LABELS}
METHODS = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed")
# The smoothing and the low-rank term that some of these announce are tensors, and are read as such.
SETTINGS = (
    *("producer", "quant_algo", "quant_type", "group_size", "exclude_modules", "quantized_layers"),
    *("kv_cache_quant_algo", "pre_quant_scale", "lora_rank", "packed_modules_mapping"),
)
