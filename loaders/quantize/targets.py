"""What a layer becomes, given its role and the format that was asked for the model."""

from __future__ import annotations

from dataclasses import dataclass

from .names import MIXED
from .rules import Role, is_large
from .values import LayerValues

# A sensitive layer can have these, which are as fine as fp8-tensor. Any other gives way to it.
_FINE_ENOUGH = ("fp8-channel", "fp8-block", "mxfp8")


@dataclass(frozen=True)
class Target:
    format: str
    exact_inputs: bool = False  # Its activations are to stay unquantized.
    only_if_lossless: bool = False  # Unless its codes can be kept, it is not to be quantized at all.


def default_target(format: str, role: Role | None, source: LayerValues) -> Target | None:
    """None leaves the layer out. `mixed` starts from NVFP4."""
    format = "nvfp4" if format == MIXED else format
    if role is Role.BULK:
        return Target(format)
    if role is not Role.SENSITIVE or not is_large(source.shape):
        return None
    if format == source.format and source.has_four_bits:  # More bits would bring nothing back.
        return Target(format)
    return Target(format if format in _FINE_ENOUGH else "fp8-tensor", exact_inputs=True)
