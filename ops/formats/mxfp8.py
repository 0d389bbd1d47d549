"""FP8 codes with a power-of-two scale for each 32."""

from .record import PER_TENSOR, Format

MXFP8 = Format(
    "mxfp8",
    codes="e4m3",
    quantizer="mxfp8.quantize_mxfp8",
    variants={"mxfp8": PER_TENSOR},
    comfy_labels={"e4m3": "mxfp8"},
    kitchen_layout="TensorCoreMXFP8Layout",
    group=32,
    scale_codes="e8m0",
    stores_float_scale=False,
)
