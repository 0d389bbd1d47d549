"""Krea 2."""

from .family import Family, Naming, under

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
