"""Flux and the models that are built from its blocks: Chroma, LongCat, Ovis, Flux 2, HunyuanVideo and HunyuanImage."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from .family import Family
from .naming import DiffusersModel, Naming, Rows, feed_forward, fused, inside, under

_EMBEDDER = {"linear_1": "in_layer", "linear_2": "out_layer"}
_DOUBLE_ATTENTION = {
    **fused("attn.to_{}", "img_attn.qkv"),
    **fused("attn.add_{}_proj", "txt_attn.qkv"),
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
}
_SINGLE_NORMS = {"attn.norm_q.weight": "norm.query_norm.scale", "attn.norm_k.weight": "norm.key_norm.scale"}
_FINAL_MODULATION = "final_layer.adaLN_modulation.1"
_SHARED = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "norm_out.linear": _FINAL_MODULATION,
    "proj_out": "final_layer.linear",
    **under("transformer_blocks.#", "double_blocks.#", _DOUBLE_ATTENTION),
    **under("single_transformer_blocks.#", "single_blocks.#", _SINGLE_NORMS),
}
_MODULATION = {
    "transformer_blocks.#.norm1.linear": "double_blocks.#.img_mod.lin",
    "transformer_blocks.#.norm1_context.linear": "double_blocks.#.txt_mod.lin",
    "single_transformer_blocks.#.norm.linear": "single_blocks.#.modulation.lin",
}
_SINGLE_LAYERS = {
    **fused("single_transformer_blocks.#.attn.to_{}", "single_blocks.#.linear1"),
    "single_transformer_blocks.#.proj_mlp": "single_blocks.#.linear1",
    "single_transformer_blocks.#.proj_out": "single_blocks.#.linear2",
}
_SIGNATURE = ("x_embedder.weight", "context_embedder.weight", "proj_out", "single_transformer_blocks.0.proj_mlp")
# Newer ComfyUI files call a norm's scale its weight.
_NORM_SPELLING = (r"(_norm|norms\.\d+)\.weight$", r"\1.scale")


def _mlps(names: Rows) -> dict[str, str | tuple[str, ...]]:
    image = under("transformer_blocks.#.ff", "double_blocks.#.img_mlp", names)
    return image | under("transformer_blocks.#.ff_context", "double_blocks.#.txt_mlp", names)


def _flux_naming(own: Rows) -> Naming:
    names = {**_SHARED, **_MODULATION, **_SINGLE_LAYERS, **_mlps(feed_forward("0", "2")), **own}
    return Naming(names, swapped=(_FINAL_MODULATION,))


def _attention_and_mlp(rows: int, columns: int) -> tuple[int, ...]:
    return (columns, columns, columns, rows - 3 * columns) if rows > 3 * columns else (rows,)


_TIME_AND_TEXT = {
    **under("time_text_embed.timestep_embedder", "time_in", _EMBEDDER),
    **under("time_text_embed.text_embedder", "vector_in", _EMBEDDER),
    **under("time_text_embed.guidance_embedder", "guidance_in", _EMBEDDER),
}
_TIME_AND_GUIDANCE = {
    **under("time_guidance_embed.timestep_embedder", "time_in", _EMBEDDER),
    **under("time_guidance_embed.guidance_embedder", "guidance_in", _EMBEDDER),
}
_FLUX_NAMING = _flux_naming(_TIME_AND_TEXT)
_FLUX = DiffusersModel(
    "Flux", (*_SIGNATURE, "time_text_embed.text_embedder"), _FLUX_NAMING, spellings=(_NORM_SPELLING,)
)
_CHROMA = DiffusersModel(
    "Chroma",
    (*_SIGNATURE, "distilled_guidance_layer"),
    _flux_naming(
        under("distilled_guidance_layer.layers.#", "distilled_guidance_layer.layers.#", _EMBEDDER)
        | {"distilled_guidance_layer.norms.#.weight": "distilled_guidance_layer.norms.#.scale"}
    ),
    spellings=(_NORM_SPELLING,),
)
_OVIS = DiffusersModel(
    "Ovis-Image",
    (*_SIGNATURE, "timestep_embedder", "transformer_blocks.0.ff.net.2", "context_embedder_norm"),
    _flux_naming(
        under("timestep_embedder", "time_in", _EMBEDDER)
        | under("context_embedder_norm", "txt_norm", {"weight": "scale"})
        | _mlps(feed_forward(("up_proj", "gate_proj"), "down_proj"))
    ),
    single_file=False,
    spellings=(_NORM_SPELLING,),
)
_LONGCAT = DiffusersModel(
    "LongCat-Image",
    (*_SIGNATURE, "time_embed.timestep_embedder", "norm_out.linear", "!caption_projection"),
    _flux_naming(under("time_embed.timestep_embedder", "time_in", _EMBEDDER)),
    single_file=False,
    spellings=(_NORM_SPELLING,),
)

_FLUX2_BLOCKS = {
    **_mlps({"linear_in": "0", "linear_out": "2"}),
    "single_transformer_blocks.#.attn.to_qkv_mlp_proj": "single_blocks.#.linear1",
    "single_transformer_blocks.#.attn.to_out": "single_blocks.#.linear2",
}
_FLUX2_MODULATION = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
_FLUX2 = DiffusersModel(
    "Flux 2",
    (*_SIGNATURE[:3], "double_stream_modulation_img.linear"),
    Naming(
        _SHARED | _FLUX2_BLOCKS | _TIME_AND_GUIDANCE | {f"{name}.linear": f"{name}.lin" for name in _FLUX2_MODULATION},
        swapped=(_FINAL_MODULATION,),
    ),
    spellings=(_NORM_SPELLING,),
)

_NORMS = {key: str(value) for key, value in _SHARED.items() if key.endswith(".weight")}
_TRAINERS_NAMES = (
    Naming(_FLUX2_BLOCKS),
    # By module, since a norm's tensor is "scale" in some files and "weight" in others.
    Naming({key.removesuffix(".weight"): value.removesuffix(".scale") for key, value in _NORMS.items()}),
    # Some adapt only the attention's part of a single block's input layer.
    Naming(inside("single_blocks.#", "single_blocks.#", {"linear1_qkv": "linear1", "linear1_mlp": "linear1"})),
)

FLUX = Family(
    "Flux",
    signatures=("double_blocks.#.img_attn.qkv", "single_blocks.#.linear1", "single_transformer_blocks.#.proj_mlp"),
    kept=("txt_in", "final_layer", "distilled_guidance_layer"),
    fused={"linear1": _attention_and_mlp},
    diffusers=(_FLUX, _CHROMA, _OVIS, _LONGCAT),
    other_names=lambda _: _TRAINERS_NAMES,
)
FLUX2 = Family(
    "Flux 2",
    signatures=("double_stream_modulation_img.lin", "double_stream_modulation_img.linear"),
    kept=("txt_in", "final_layer", r"\w+_stream_modulation\w*"),
    fused=FLUX.fused,
    diffusers=(_FLUX2,),
    other_names=lambda _: (_FLUX_NAMING, *_TRAINERS_NAMES),  # Some trainers keep Flux 1's names.
)

# Hunyuan's models are Flux's blocks behind a refiner for the text.
_REFINER_BLOCK = {
    **fused("attn.to_{}", "self_attn.qkv"),
    "attn.to_out.0": "self_attn.proj",
    **under("ff", "mlp", feed_forward("0", "2")),
    "norm_out.linear": "adaLN_modulation.1",
}
_REFINER = {
    "proj_in": "input_embedder",
    **under("time_text_embed.timestep_embedder", "t_embedder", _EMBEDDER),
    **under("time_text_embed.text_embedder", "c_embedder", _EMBEDDER),
    **under("token_refiner.refiner_blocks.#", "individual_token_refiner.blocks.#", _REFINER_BLOCK),
}
_BYT5 = under("context_embedder_2", "byt5_in", {"norm": "layernorm"} | {f"linear_{n}": f"fc{n}" for n in "123"})
_VISION = {"norm_in": "0", "linear_1": "1", "linear_2": "3", "norm_out": "4"}
# Tencent's spelling of a part of a name, and ComfyUI's.
_TENCENT_SPELLINGS = (
    (r"(_mod|\.modulation)\.linear\b", r"\1.lin"),
    (r"mlp\.fc1\b", "mlp.0"),
    (r"mlp\.fc2\b", "mlp.2"),
    (r"(_in|t_embedder)\.mlp\.0\b|(c_embedder)\.linear_1\b", r"\1\2.in_layer"),
    (r"(_in|t_embedder)\.mlp\.2\b|(c_embedder)\.linear_2\b", r"\1\2.out_layer"),
    (r"_attn_(qkv|proj)\b", r"_attn.\1"),
    (r"[._]q_norm\b", ".norm.query_norm"),
    (r"[._]k_norm\b", ".norm.key_norm"),
    _NORM_SPELLING,
)
_LORA_SPELLINGS = {
    "_mod.lin.": "_mod.linear.",
    ".modulation.lin.": ".modulation.linear.",
    "mlp.0.": "mlp.fc1.",
    "mlp.2.": "mlp.fc2.",
    "_in.in_layer.": "_in.mlp.0.",
    "_in.out_layer.": "_in.mlp.2.",
}


def _hunyuan(name: str, marker: str, own: Rows, single_file: bool = False) -> DiffusersModel:
    naming = _flux_naming({**under("context_embedder", "txt_in", _REFINER), **own})
    signature = ("context_embedder.proj_in", "x_embedder.proj", "proj_out", marker)
    return DiffusersModel(name, signature, naming, single_file, spellings=_TENCENT_SPELLINGS)


_HUNYUAN_VIDEO = _hunyuan("HunyuanVideo", "time_text_embed.text_embedder", _TIME_AND_TEXT, single_file=True)
_HUNYUAN_VIDEO_15 = _hunyuan(
    "HunyuanVideo 1.5",
    "cond_type_embed",
    {
        **_BYT5,
        **under("time_embed.timestep_embedder", "time_in", _EMBEDDER),
        **under("time_embed.timestep_embedder_r", "time_r_in", _EMBEDDER),
        **under("image_embedder", "vision_in.proj", _VISION),
        "cond_type_embed": "cond_type_embedding",
    },
)
_HUNYUAN_IMAGE = _hunyuan(
    "HunyuanImage",
    "time_guidance_embed.timestep_embedder",
    _BYT5 | _TIME_AND_GUIDANCE | under("time_guidance_embed.timestep_embedder_r", "time_r_in", _EMBEDDER),
)


def _replace_parts(module: str, spellings: dict[str, str]) -> str:
    name = f"{module}."
    for old, new in spellings.items():
        name = name.replace(old, new)
    return name[:-1]


def _other_spelling(modules: Collection[str]) -> Iterator[Naming]:
    """Models and LoRAs are both published in either one."""
    for spellings in (_LORA_SPELLINGS, {new: old for old, new in _LORA_SPELLINGS.items()}):
        yield Naming({_replace_parts(module, spellings): module for module in modules})


HUNYUAN_VIDEO = Family(
    "HunyuanVideo",
    signatures=("txt_in.input_embedder",),
    kept=("final_layer",),
    sensitive=("individual_token_refiner",),
    fused=FLUX.fused,
    diffusers=(_HUNYUAN_VIDEO, _HUNYUAN_VIDEO_15, _HUNYUAN_IMAGE),
    other_names=_other_spelling,
)
