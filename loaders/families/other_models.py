"""Models for sound, and the language models that serve as text encoders.

ComfyUI's model for sound includes its conditioning, which diffusers keeps in other models. So these tables take files
into diffusers, and `needs` stops them on the way back.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from .family import Family
from .naming import EMBEDDER, DiffusersModel, Naming, Rows, feed_forward, fused, under

_ACE_ATTENTION = {
    **{f"to_{part}": f"{part}_proj" for part in "qkv"},
    **{f"norm_{part}": f"{part}_norm" for part in "qk"},
    "to_out.0": "o_proj",
}
_ACE_BLOCK = under("self_attn", "self_attn", _ACE_ATTENTION) | under("cross_attn", "cross_attn", _ACE_ATTENTION)
_ACE_SAME = ("time_embed", "time_embed_r", "condition_embedder", "norm_out", "scale_shift_table")
_ACE_NAMES = {
    **under("layers.#", "decoder.layers.#", _ACE_BLOCK),
    **{name: f"decoder.{name}" for name in _ACE_SAME},
    "proj_in_conv": "decoder.proj_in.1",
    "proj_out_conv": "decoder.proj_out.1",
}


def _inside_the_decoder(modules: Collection[str]) -> Iterator[Naming]:
    """Its LoRAs are trained on the decoder alone."""
    yield Naming({module.removeprefix("decoder."): module for module in modules if module.startswith("decoder.")})


ACE_STEP = Family(
    "ACE-Step",
    signatures=("lyric_encoder.layers.#.self_attn.q_proj",),
    diffusers=(
        DiffusersModel(
            "ACE-Step 1.5",
            ("time_embed_r", "proj_in_conv", "layers.0.self_attn.to_q"),
            Naming(_ACE_NAMES),
            single_file=False,
            dropped=r"^(encoder|tokenizer|detokenizer)\.|^null_condition_emb$|\.rotary_emb\.",
            needs=("encoder",),
        ),
    ),
    other_names=_inside_the_decoder,
)


def _layer_norms(names: dict[str, str]) -> Rows:
    kinds = {"weight": "gamma", "bias": "beta"}
    return {f"{key}.{theirs}": f"{value}.{own}" for key, value in names.items() for theirs, own in kinds.items()}


_AUDIO_SELF_ATTENTION = fused("to_{}", "to_qkv") | {"to_out.0": "to_out"}
_AUDIO_ENDS = {"proj_in": "transformer.project_in", "proj_out": "transformer.project_out"}
_AUDIO1_BLOCK = {
    **under("attn1", "self_attn", _AUDIO_SELF_ATTENTION),
    **under("attn2", "cross_attn", fused("to_{}", "to_kv", "kv") | {"to_out.0": "to_out"}),
    **under("ff", "ff.ff", feed_forward("0.proj", "2")),
    **_layer_norms({"norm1": "pre_norm", "norm2": "cross_attend_norm", "norm3": "ff_norm"}),
}
_AUDIO1_NAMES = {
    **_AUDIO_ENDS,
    **under("transformer_blocks.#", "transformer.layers.#", _AUDIO1_BLOCK),
    "time_proj.weight": "timestep_features.weight",
    "timestep_proj": "to_timestep_embed",
    "global_proj": "to_global_embed",
    "cross_attention_proj": "to_cond_embed",
}
_AUDIO3_BLOCK = {"self_attn.to_qkv": "self_attn.to_qkv", "ff.proj_in": "ff.ff.0.proj", "ff.proj_out": "ff.ff.2"}
_AUDIO3_MODEL = {
    **_AUDIO_ENDS,
    **under("transformer_blocks.#", "transformer.layers.#", _AUDIO3_BLOCK),
    **{name: f"transformer.{name}" for name in ("memory_tokens", "global_cond_embedder", "rotary_pos_emb")},
    **{f"to_{name}_embed": f"to_{name}_embed" for name in ("timestep", "cond", "global")},
    **{f"{name}process_conv": f"{name}process_conv" for name in ("pre", "post")},
}
# One of its tensors lies outside the model's prefix, so the table has whole keys.
_AUDIO3_NAMES = {
    **{theirs: f"model.model.{original}" for theirs, original in _AUDIO3_MODEL.items()},
    "prompt_padding_embedding": "conditioner.conditioners.prompt.padding_embedding",
}
_MUSIC_BLOCK = {
    **under("attn", "self_attn", _AUDIO_SELF_ATTENTION),
    **_layer_norms({"norm1": "pre_norm", "norm2": "ff_norm"}),
    "ff_in": "ff.ff.0.proj",
    "ff_out": "ff.ff.2",
}
_MUSIC_MODEL = {
    **_AUDIO_ENDS,
    **under("transformer_blocks.#", "transformer.layers.#", _MUSIC_BLOCK),
    **under("time_embed", "to_timestep_embed", EMBEDDER),
    **{f"{name}process_conv": f"{name}process_conv" for name in ("pre", "post")},
    "time_proj": "timestep_features",
}

# With MiniMax Music 3, which has its blocks.
STABLE_AUDIO = Family(
    "Stable Audio",
    signatures=("transformer.layers.#.self_attn.to_qkv",),
    diffusers=(
        DiffusersModel(
            "MiniMax Music 3",
            ("postprocess_conv", "transformer_blocks.0.ff_in"),
            Naming({theirs: f"diffusion_transformer.{original}" for theirs, original in _MUSIC_MODEL.items()}),
            single_file=False,
            dropped=r"^(cond_layer_|latent_conditioners\.)|\.rotary_pos_emb\.",
            needs=("latent_conditioners",),
        ),
        DiffusersModel(
            "Stable Audio 3",
            ("postprocess_conv", "global_cond_embedder", "transformer_blocks.0.ff.proj_in"),
            # Differential attention has q, k, v, q2, k2 in the original, and q, q2, k, k2, v in diffusers.
            Naming(_AUDIO3_NAMES, shuffled={"model.model.transformer.layers.#.self_attn.to_qkv": (0, 3, 1, 4, 2)}),
            single_file=False,
            dropped=r"^(pretransform|text_encoders)\.|^conditioner\.(?!conditioners\.prompt\.padding_embedding$)",
            needs=("conditioner.conditioners.seconds_total",),
        ),
        DiffusersModel(
            "Stable Audio",
            ("postprocess_conv", "cross_attention_proj", "transformer_blocks.0.attn2.to_k"),
            Naming(_AUDIO1_NAMES, shapes={"timestep_features.weight": ((-1,), (-1, 1))}),
            single_file=False,
            dropped=r"\.rotary_pos_emb\.",
            needs=("conditioner",),
        ),
    ),
)

# Llama, Qwen, Gemma, Mistral and GPT-OSS.
LANGUAGE_MODEL = Family(
    "language model",
    signatures=("layers.#.self_attn.o_proj", "layers.#.linear_attn.out_proj"),
    # The towers that read pictures and sound are small, and an error there changes all that the model sees.
    kept=("visual", r"vision_(?:model|tower|encoder)", r"audio_(?:model|tower)", "multi_modal_projector"),
)
