"""Model families: their names, prefixes, fused parts and sensitive layers.

A model that is of no family gets the general rules of `quantize/rules.py` alone.
"""

from __future__ import annotations

from collections.abc import Iterable

from .family import Family
from .flux import FLUX, FLUX2, HUNYUAN_VIDEO
from .image_models import (
    AURAFLOW,
    ERNIE,
    HIDREAM,
    HUNYUAN_DIT,
    IDEOGRAM,
    JOYIMAGE,
    KREA2,
    OMNIGEN2,
    PIXART,
    QWEN_IMAGE,
    Z_IMAGE,
)
from .naming import NUMBER
from .other_models import ACE_STEP, LANGUAGE_MODEL, STABLE_AUDIO
from .stable_diffusion import CASCADE, SD3, UNET
from .video_models import COGVIDEO, COSMOS, KANDINSKY5, LTX, MINIMAX_H3, MOCHI
from .wan import WAN

# The first match wins, so a family stands before one whose layers it shares.
FAMILIES = (
    JOYIMAGE,
    WAN,
    HUNYUAN_VIDEO,
    FLUX2,
    FLUX,
    QWEN_IMAGE,
    MINIMAX_H3,
    LTX,
    SD3,
    UNET,
    CASCADE,
    Z_IMAGE,
    OMNIGEN2,
    KREA2,
    IDEOGRAM,
    AURAFLOW,
    PIXART,
    HUNYUAN_DIT,
    HIDREAM,
    ERNIE,
    COSMOS,
    MOCHI,
    COGVIDEO,
    KANDINSKY5,
    ACE_STEP,
    STABLE_AUDIO,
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
