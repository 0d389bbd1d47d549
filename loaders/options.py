"""The options of every way to load. They import nothing heavy, since ComfyUI reads them as it starts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..ops.scheme import ACTIVATION_MODES, MATMUL_MODES
from .quantize_formats import ON_LOAD, full_name

LORA_MODES = ("side-branch", "merge")
DIALECT_CHOICES = ("auto", "comfyui", "modelopt", "modelopt-swizzled")
QUANTIZE_FORMATS = ("none", *ON_LOAD)
CHOICES = {
    "matmul": MATMUL_MODES,
    "activations": ACTIVATION_MODES,
    "lora_mode": LORA_MODES,
    "dialect": DIALECT_CHOICES,
    "quantize": QUANTIZE_FORMATS,
    "spare_layers": ("refuse", "leave-out"),
}
OPTION_NAMES = (*CHOICES, "precise_steps")


@dataclass(frozen=True)
class Options:
    matmul: str = "auto"
    activations: str = "auto"
    lora_mode: str = "side-branch"
    dialect: str = "auto"
    quantize: str = "none"
    precise_steps: float = 0.2  # The share of the first sampling steps that avoid 4-bit activations.
    spare_layers: str = "refuse"  # Those that the host's model has no place for.

    def __post_init__(self) -> None:
        object.__setattr__(self, "quantize", full_name(self.quantize))
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        share = self.precise_steps
        if isinstance(share, bool) or not isinstance(share, (int, float)) or not 0 <= share <= 1:
            raise ValueError(f"precise_steps must be a share of the steps, from 0 to 1, not {share!r}.")

    @classmethod
    def from_inputs(cls, inputs: Mapping[str, Any]) -> Options:
        """The options among a node's inputs."""
        return cls(**{name: inputs[name] for name in OPTION_NAMES if name in inputs})

    def precise_count(self, total_steps: int) -> int:
        """Rounded down, so that a schedule of a few steps is not slowed by the default."""
        return math.floor(self.precise_steps * total_steps + 1e-6)  # Widgets give 0.3 as 0.29999999.
