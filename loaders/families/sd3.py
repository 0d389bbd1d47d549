"""Stable Diffusion 3 and 3.5."""

from collections.abc import Collection, Iterator

from .family import Family, Naming, under

_EMBEDDER = {"linear_1": "0", "linear_2": "2"}
_BLOCK = {
    **{f"attn.to_{part}": "x_block.attn.qkv" for part in "qkv"},
    **{f"attn2.to_{part}": "x_block.attn2.qkv" for part in "qkv"},
    **{f"attn.add_{part}_proj": "context_block.attn.qkv" for part in "qkv"},
    **under("attn", "x_block.attn", {"to_out.0": "proj", "norm_q": "ln_q", "norm_k": "ln_k"}),
    **under("attn2", "x_block.attn2", {"to_out.0": "proj", "norm_q": "ln_q", "norm_k": "ln_k"}),
    **under("attn", "context_block.attn", {"to_add_out": "proj", "norm_added_q": "ln_q", "norm_added_k": "ln_k"}),
    **under("ff.net", "x_block.mlp", {"0.proj": "fc1", "2": "fc2"}),
    **under("ff_context.net", "context_block.mlp", {"0.proj": "fc1", "2": "fc2"}),
    "norm1.linear": "x_block.adaLN_modulation.1",
}
_NAMES = {
    **under("transformer_blocks.#", "joint_blocks.#", _BLOCK),
    **under("time_text_embed.timestep_embedder", "t_embedder.mlp", _EMBEDDER),
    **under("time_text_embed.text_embedder", "y_embedder.mlp", _EMBEDDER),
    "pos_embed.proj": "x_embedder.proj",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}
_TEXT_MODULATION = "joint_blocks.{}.context_block.adaLN_modulation.1"


def _text_modulation(modules: Collection[str]) -> Iterator[Naming]:
    """The last block's text has no output, and there diffusers orders scale and shift as in the final layer."""
    blocks = {module.split(".")[1] for module in modules if module.startswith("joint_blocks.")}
    names = {f"transformer_blocks.{block}.norm1_context.linear": _TEXT_MODULATION.format(block) for block in blocks}
    last = [block for block in blocks if f"joint_blocks.{block}.context_block.attn.proj" not in modules]
    yield Naming(names, swapped=tuple(map(_TEXT_MODULATION.format, last)))


SD3 = Family(
    "SD3",
    signatures=("joint_blocks.#.context_block.attn.qkv",),
    diffusers=Naming(_NAMES, swapped=("final_layer.adaLN_modulation.1",)),
    other_names=_text_modulation,
)
