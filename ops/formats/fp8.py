"""FP8 codes under a float32 grid. One block shape covers per-tensor, per-channel, 1xB and tile scales."""

from .record import PER_CHANNEL, PER_TENSOR, Format

FP8 = Format(
    "fp8",
    codes="e4m3",
    quantizer="fp8.quantize_fp8",
    variants={"fp8-tensor": PER_TENSOR, "fp8-channel": PER_CHANNEL, "fp8-block": (1, 64), "fp8-tile": (128, 128)},
    comfy_labels={"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"},
    kitchen_layout="TensorCoreFP8Layout",
)
