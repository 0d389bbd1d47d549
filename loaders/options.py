"""The options of every way to load. They import nothing heavy, since ComfyUI reads them as it starts."""

from dataclasses import dataclass

from ..ops.scheme import ACTIVATION_MODES, MATMUL_MODES

LORA_MODES = ("side-branch", "merge")
DIALECT_CHOICES = ("auto", "comfyui", "modelopt", "modelopt-swizzled")
QUANTIZE_FORMATS = (
    "none",
    "fp8-tensor",
    "fp8-channel",
    "fp8-block",
    "mxfp8",
    "nvfp4",
    "mixed",
    "fp8w8a8-pt",
    "vllm-fp8w8a8-pt",
)
CHOICES = {
    "matmul": MATMUL_MODES,
    "activations": ACTIVATION_MODES,
    "lora_mode": LORA_MODES,
    "dialect": DIALECT_CHOICES,
    "quantize": QUANTIZE_FORMATS,
}


@dataclass(frozen=True)
class Options:
    matmul: str = "auto"
    activations: str = "auto"
    lora_mode: str = "side-branch"
    dialect: str = "auto"
    quantize: str = "none"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
