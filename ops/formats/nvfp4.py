"""Four-bit codes, an e4m3 scale for each 16, and a float32 scale over those."""

from .record import PER_TENSOR, Format

NVFP4 = Format(
    "nvfp4",
    codes="e2m1",
    quantizer="nvfp4.quantize_nvfp4",
    variants={"nvfp4": PER_TENSOR},
    comfy_labels={"e2m1": "nvfp4"},
    kitchen_layout="TensorCoreNVFP4Layout",
    group=16,
    scale_codes="e4m3",
)
