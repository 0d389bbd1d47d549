"""OmniGen 2 and Boogu-Image, which begin with refiners as Z-Image does."""

from .family import Family
from .z_image import Z_IMAGE

OMNIGEN2 = Family(
    "OmniGen 2",
    signatures=("ref_image_patch_embedder",),
    sensitive=Z_IMAGE.sensitive,
    stacks=Z_IMAGE.stacks,
)
