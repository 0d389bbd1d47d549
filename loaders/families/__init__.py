"""One file for each model family: its names, prefixes, fused parts and sensitive layers.

A model that is of no family gets the general rules of `quantize/rules.py` alone.
"""

from __future__ import annotations

from collections.abc import Iterable

from .ace_step import ACE_STEP
from .cosmos import COSMOS
from .family import NUMBER, Family
from .flux import FLUX
from .flux2 import FLUX2
from .hunyuan_video import HUNYUAN_VIDEO
from .krea2 import KREA2
from .language_model import LANGUAGE_MODEL
from .ltx import LTX
from .minimax_h3 import MINIMAX_H3
from .omnigen2 import OMNIGEN2
from .qwen_image import QWEN_IMAGE
from .sd3 import SD3
from .unet import UNET
from .wan import WAN
from .z_image import Z_IMAGE

# The first match wins, so a family stands before one whose layers it shares.
FAMILIES = (
    WAN,
    HUNYUAN_VIDEO,
    FLUX2,
    FLUX,
    QWEN_IMAGE,
    MINIMAX_H3,
    LTX,
    SD3,
    UNET,
    Z_IMAGE,
    OMNIGEN2,
    KREA2,
    COSMOS,
    ACE_STEP,
    LANGUAGE_MODEL,
)
UNKNOWN = Family("unknown", ())

DIFFUSION_PREFIX = "model.diffusion_model."
PREFIXES = (
    *("", DIFFUSION_PREFIX, "diffusion_model.", "model.model.", "model.", "transformer."),
    *(prefix for family in FAMILIES for prefix in family.prefixes),
)


def family_of(layer_names: Iterable[str]) -> Family:
    """The names may have any prefix."""
    kinds = {"." + NUMBER.sub("#", name) for name in layer_names}
    for family in FAMILIES:
        endings = tuple(f".{signature}" for signature in family.signatures)
        if any(kind.endswith(endings) for kind in kinds):
            return family
    return UNKNOWN
