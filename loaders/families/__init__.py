"""Model families: their names, prefixes, fused parts and sensitive layers.

A model that is of no family gets the general rules of `quantize/rules.py` alone.
"""

from __future__ import annotations

from collections.abc import Iterable

from .family import NUMBER, Family
from .flux import FLUX, FLUX2, HUNYUAN_VIDEO
from .image_models import KREA2, OMNIGEN2, QWEN_IMAGE, Z_IMAGE
from .other_models import ACE_STEP, LANGUAGE_MODEL
from .stable_diffusion import SD3, UNET
from .video_models import COSMOS, LTX, MINIMAX_H3
from .wan import WAN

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
