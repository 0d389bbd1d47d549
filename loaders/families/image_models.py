"""Transformers for pictures, other than Flux and Stable Diffusion."""

from .family import Family, Naming, under

_ATTENTION = {**{f"to_{part}": "qkv" for part in "qkv"}, "to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}
_Z_IMAGE_NAMES = {
    **under("layers.#.attention", "layers.#.attention", _ATTENTION),
    **under("context_refiner.#.attention", "context_refiner.#.attention", _ATTENTION),
    **under("noise_refiner.#.attention", "noise_refiner.#.attention", _ATTENTION),
    "all_x_embedder.2-1": "x_embedder",
    "all_final_layer.2-1.linear": "final_layer.linear",
    "all_final_layer.2-1.adaLN_modulation.1": "final_layer.adaLN_modulation.1",
}

Z_IMAGE = Family(
    "Z-Image",
    signatures=("noise_refiner.#.feed_forward.w1",),
    sensitive=(r"\w+_refiner",),  # All of the input passes through these few blocks first.
    stacks=(r"\w+_refiner",),
    diffusers=Naming(_Z_IMAGE_NAMES),
)


OMNIGEN2 = Family(
    "OmniGen 2",
    signatures=("ref_image_patch_embedder",),
    sensitive=Z_IMAGE.sensitive,
    stacks=Z_IMAGE.stacks,
)


QWEN_IMAGE = Family(
    "Qwen-Image",
    signatures=("transformer_blocks.#.img_mod.#",),
    kept=("time_text_embed", "norm_out"),
)


_STACKS = {
    "transformer_blocks.#": "blocks.#",
    "text_fusion.layerwise_blocks.#": "txtfusion.layerwise_blocks.#",
    "text_fusion.refiner_blocks.#": "txtfusion.refiner_blocks.#",
}
_BLOCK = {
    **{f"attn.to_{part}": f"attn.w{part}" for part in "qkv"},
    "attn.to_gate": "attn.gate",
    "attn.to_out.0": "attn.wo",
    **{f"ff.{part}": f"mlp.{part}" for part in ("gate", "up", "down")},
}
_EDGES = {
    "img_in": "first",
    **under("time_embed", "tmlp", {"linear_1": "0", "linear_2": "2"}),
    **under("txt_in", "txtmlp", {"linear_1": "1", "linear_2": "3"}),
    "time_mod_proj": "tproj.1",
    "text_fusion.projector": "txtfusion.projector",
    "final_layer.linear": "last.linear",
}


def _in_every_block(names: dict[str, str]) -> dict[str, str]:
    return {key: value for theirs, original in _STACKS.items() for key, value in under(theirs, original, names).items()}


KREA2 = Family(
    "Krea 2",
    signatures=("txtfusion.projector",),
    diffusers=Naming(_EDGES | _in_every_block(_BLOCK)),
    other_names=lambda _: [Naming(_in_every_block({"attn.to_out": "attn.wo"}))],
)
