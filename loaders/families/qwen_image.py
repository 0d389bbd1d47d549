"""Qwen-Image and Qwen-Image-Edit, whose original names are diffusers'."""

from .family import Family

QWEN_IMAGE = Family(
    "Qwen-Image",
    signatures=("transformer_blocks.#.img_mod.#",),
    kept=("time_text_embed", "norm_out"),
)
