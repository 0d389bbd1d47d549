"""Flux and the models that are built from its blocks: Chroma, Flux 2, HunyuanVideo and HunyuanImage."""

from collections.abc import Collection, Iterator

from .family import Family, Naming, Renaming, under

EMBEDDER = {"linear_1": "in_layer", "linear_2": "out_layer"}
_DOUBLE = {
    **{f"attn.to_{part}": "img_attn.qkv" for part in "qkv"},
    **{f"attn.add_{part}_proj": "txt_attn.qkv" for part in "qkv"},
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
}
_SINGLE = {"attn.norm_q.weight": "norm.query_norm.scale", "attn.norm_k.weight": "norm.key_norm.scale"}
FINAL_MODULATION = "final_layer.adaLN_modulation.1"
SHARED_NAMES = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "norm_out.linear": FINAL_MODULATION,
    "proj_out": "final_layer.linear",
    **under("transformer_blocks.#", "double_blocks.#", _DOUBLE),
    **under("single_transformer_blocks.#", "single_blocks.#", _SINGLE),
}
SHARED_SIGNATURE = ("x_embedder.weight", "context_embedder.weight", "norm_out.linear.weight")
_NAMES = {
    **SHARED_NAMES,
    **under("time_text_embed.timestep_embedder", "time_in", EMBEDDER),
    **under("time_text_embed.text_embedder", "vector_in", EMBEDDER),
    **under("time_text_embed.guidance_embedder", "guidance_in", EMBEDDER),
    **under("transformer_blocks.#.ff.net", "double_blocks.#.img_mlp", {"0.proj": "0", "2": "2"}),
    **under("transformer_blocks.#.ff_context.net", "double_blocks.#.txt_mlp", {"0.proj": "0", "2": "2"}),
    "transformer_blocks.#.norm1.linear": "double_blocks.#.img_mod.lin",
    "transformer_blocks.#.norm1_context.linear": "double_blocks.#.txt_mod.lin",
    **{f"single_transformer_blocks.#.attn.to_{part}": "single_blocks.#.linear1" for part in "qkv"},
    "single_transformer_blocks.#.proj_mlp": "single_blocks.#.linear1",
    "single_transformer_blocks.#.proj_out": "single_blocks.#.linear2",
    "single_transformer_blocks.#.norm.linear": "single_blocks.#.modulation.lin",
}
FLUX2_BLOCKS = {
    **under("transformer_blocks.#.ff", "double_blocks.#.img_mlp", {"linear_in": "0", "linear_out": "2"}),
    **under("transformer_blocks.#.ff_context", "double_blocks.#.txt_mlp", {"linear_in": "0", "linear_out": "2"}),
    "single_transformer_blocks.#.attn.to_qkv_mlp_proj": "single_blocks.#.linear1",
    "single_transformer_blocks.#.attn.to_out": "single_blocks.#.linear2",
}
_NORMS = {key: value for key, value in SHARED_NAMES.items() if value.endswith(".scale")}
TRAINERS_NAMES = (
    Naming(FLUX2_BLOCKS),
    # By module, since a norm's tensor is "scale" in some files and "weight" in others.
    Naming({key.removesuffix(".weight"): value.removesuffix(".scale") for key, value in _NORMS.items()}),
    # Some adapt only the attention's part of a single block's input layer.
    Naming(under("single_blocks.#", "single_blocks.#", {"linear1_qkv": "linear1", "linear1_mlp": "linear1"})),
)


def attention_and_mlp(rows: int, columns: int) -> tuple[int, ...]:
    return (columns, columns, columns, rows - 3 * columns) if rows > 3 * columns else (rows,)


FLUX = Family(
    "Flux",
    signatures=("double_blocks.#.img_attn.qkv", "single_blocks.#.linear1", "single_transformer_blocks.#.proj_mlp"),
    kept=("txt_in", "final_layer", "distilled_guidance_layer"),
    fused={"linear1": attention_and_mlp},
    diffusers=Naming(_NAMES, swapped=(FINAL_MODULATION,)),
    renaming=Renaming(
        (
            *SHARED_SIGNATURE,
            "time_text_embed.timestep_embedder.linear_1.weight",
            "single_transformer_blocks.0.proj_mlp.weight",
        )
    ),
    other_names=lambda _: TRAINERS_NAMES,
)


_FLUX2_NAMES = {
    **SHARED_NAMES,
    **FLUX2_BLOCKS,
    **under("time_guidance_embed.timestep_embedder", "time_in", EMBEDDER),
    **under("time_guidance_embed.guidance_embedder", "guidance_in", EMBEDDER),
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
}

FLUX2 = Family(
    "Flux 2",
    signatures=("double_stream_modulation_img.lin", "double_stream_modulation_img.linear"),
    kept=("txt_in", "final_layer", r"\w+_stream_modulation\w*"),
    fused=FLUX.fused,
    diffusers=Naming(_FLUX2_NAMES, swapped=(FINAL_MODULATION,)),
    renaming=Renaming((*SHARED_SIGNATURE, "double_stream_modulation_img.linear.weight")),
    other_names=lambda _: [*filter(None, [FLUX.diffusers]), *TRAINERS_NAMES],  # Some trainers keep Flux 1's names.
)


# ComfyUI's spelling of a part of a name, and Tencent's.
_SPELLINGS = {
    "_mod.lin.": "_mod.linear.",
    ".modulation.lin.": ".modulation.linear.",
    "mlp.0.": "mlp.fc1.",
    "mlp.2.": "mlp.fc2.",
    "_in.in_layer.": "_in.mlp.0.",
    "_in.out_layer.": "_in.mlp.2.",
}


def _respelled(module: str, spellings: dict[str, str]) -> str:
    name = f"{module}."
    for old, new in spellings.items():
        name = name.replace(old, new)
    return name[:-1]


def _other_spelling(modules: Collection[str]) -> Iterator[Naming]:
    """Models and LoRAs are both published in either one."""
    for spellings in (_SPELLINGS, {new: old for old, new in _SPELLINGS.items()}):
        yield Naming({_respelled(module, spellings): module for module in modules})


HUNYUAN_VIDEO = Family(
    "HunyuanVideo",
    signatures=("txt_in.input_embedder",),
    kept=("final_layer",),
    sensitive=("individual_token_refiner",),
    fused=FLUX.fused,
    other_names=_other_spelling,
)
