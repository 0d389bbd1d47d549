"""Transformers for video, other than Wan and HunyuanVideo."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from .family import Family
from .naming import EMBEDDER, Config, DiffusersModel, Naming, Rows, feed_forward, fused, inside, under

_QK_NORMS = {"norm_q": "q_norm", "norm_k": "k_norm"}


def _with_qk_norms(*attentions: str) -> Rows:
    return {
        f"{attention}.{key}": f"{attention}.{value}" for attention in attentions for key, value in _QK_NORMS.items()
    }


_LTX_BLOCK = {
    **_with_qk_norms("attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn"),
    "video_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_video",
    "audio_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_audio",
}
_LTX_CONNECTOR = under("transformer_blocks.#", "transformer_1d_blocks.#", _with_qk_norms("attn1"))
_LTX_NAMES = {
    **under("transformer_blocks.#", "transformer_blocks.#", _LTX_BLOCK),
    "proj_in": "patchify_proj",
    "time_embed": "adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    "audio_proj_in": "audio_patchify_proj",
    "audio_time_embed": "audio_adaln_single",
    "audio_prompt_adaln": "audio_prompt_adaln_single",
    "av_cross_attn_video_scale_shift": "av_ca_video_scale_shift_adaln_single",
    "av_cross_attn_audio_scale_shift": "av_ca_audio_scale_shift_adaln_single",
    "av_cross_attn_video_a2v_gate": "av_ca_a2v_gate_adaln_single",
    "av_cross_attn_audio_v2a_gate": "av_ca_v2a_gate_adaln_single",
    **under("connectors.video_connector", "video_embeddings_connector", _LTX_CONNECTOR),
    **under("connectors.audio_connector", "audio_embeddings_connector", _LTX_CONNECTOR),
}
_LTX2_SAME_SETTINGS = (
    *("num_attention_heads", "attention_head_dim", "cross_attention_dim", "in_channels", "ff_bias"),
    *("audio_num_attention_heads", "audio_attention_head_dim", "audio_cross_attention_dim", "audio_in_channels"),
    *("audio_ff_bias", "caption_channels", "rope_type", "timestep_scale_multiplier", "use_prompt_adaln_single"),
    *("audio_connector_num_attention_heads", "audio_connector_attention_head_dim"),
)
# Each setting of diffusers' transformer and connectors, and its name in the file's header.
_LTX2_SETTINGS = {
    **{name: name for name in _LTX2_SAME_SETTINGS},
    "rope_theta": "positional_embedding_theta",
    "cross_attn_timestep_scale_multiplier": "av_ca_timestep_scale_multiplier",
    "gated_attn": "apply_gated_attention",
    "cross_attn_mod": "cross_attention_adaln",
    "video_connector_num_attention_heads": "connector_num_attention_heads",
    "video_connector_attention_head_dim": "connector_attention_head_dim",
    "video_connector_num_layers": "connector_num_layers",
    "video_gated_attn": "connector_apply_gated_attention",
}


def _ltx2_header(config: Config) -> Config:
    header: dict[str, Any] = {
        original: config[theirs] for theirs, original in _LTX2_SETTINGS.items() if theirs in config
    }
    projects_prompt = config.get("use_prompt_embeddings", True)
    limits = {"pos_embed_max_pos": 20, "base_height": 2048, "base_width": 2048}
    return header | {
        "positional_embedding_max_pos": [config.get(name, default) for name, default in limits.items()],
        "audio_positional_embedding_max_pos": [config.get("audio_pos_embed_max_pos", 20)],
        "frequencies_precision": "float64" if config.get("rope_double_precision", True) else "float32",
        "caption_proj_before_connector": not projects_prompt,
        "caption_projection_first_linear": projects_prompt,
        "causal_temporal_positioning": True,
        "use_middle_indices_grid": True,
    }


def _ltx_header(config: Config) -> Config:
    """From 0.9.5 on, the first latent frame is one frame long. Diffusers has that in the pipeline, not in the model."""
    is_13b = config.get("num_layers") == 48
    return {"causal_temporal_positioning": True} if is_13b or config.get("pipeline") == "LTXConditionPipeline" else {}


_LTX_SIGNATURE = ("time_embed.emb.timestep_embedder", "proj_in", "transformer_blocks.0.attn1.norm_q", "proj_out")
LTX = Family(
    "LTX",
    signatures=("patchify_proj", "to_gate_logits"),
    kept=("to_gate_logits",),  # One row gates a whole attention head, and the layer weighs next to nothing.
    sensitive=(r"\w*embeddings_connector",),  # Every block reads the prompt through these.
    diffusers=(
        DiffusersModel(
            "LTX-2",
            (*_LTX_SIGNATURE, "audio_proj_in"),
            Naming(_LTX_NAMES),
            dropped=r"^\w+_embeddings_connector\.|^connectors\.\w*text_proj_in\.",
            folder="connectors",
            needs=("video_embeddings_connector", "audio_embeddings_connector"),
            header=_ltx2_header,
        ),
        DiffusersModel("LTX-Video", _LTX_SIGNATURE, Naming(_LTX_NAMES), dropped=r"^vae\.", header=_ltx_header),
    ),
)

_H3_BLOCK = {
    **under("attn", "attn", {**fused("to_{}", "qkv_proj"), "to_out.0": "out_proj", **_QK_NORMS}),
    **under("ff", "mlp", feed_forward("fc1", "fc2")),
}
_H3_NAMES = {
    **under("transformer_blocks.#", "blocks.#", _H3_BLOCK),
    **under("token_refiner.refiner_blocks.#", "token_refiner.blocks.#", _H3_BLOCK),
    **under("time_embedder", "time_embedder", {"linear_1": "proj_in", "linear_2": "proj_out"}),
    **inside("norm_out", "final_layer", {"norm": "norm", "linear": "adaln_proj.linear"}),
    "proj_in": "video_patch_proj",
    "audio_proj_in": "audio_patch_proj",
    "context_embedder": "condition_proj",
    "proj_out": "final_layer.video_out",
    "audio_proj_out": "final_layer.audio_out",
}


def _h3_frequencies(_: Collection[str], config: Config) -> dict[str, torch.Tensor]:
    """theta ** (-i / n), for each of RoPE's n frequencies."""
    count, theta = config.get("rope_freq_dim", 16), config.get("rope_theta", 10000.0)
    return {"rope.inv_freq": 1 / theta ** (torch.arange(count, dtype=torch.float32, device="cpu") / count)}


def _gate_and_up(rows: int, _: int) -> tuple[int, ...]:
    return rows // 2, rows - rows // 2


MINIMAX_H3 = Family(
    "MiniMax H3",
    signatures=("video_patch_proj",),
    kept=("final_layer",),  # The model runs its output layers in float32.
    fused={"mlp.fc1": _gate_and_up},
    diffusers=(
        DiffusersModel(
            "MiniMax H3",
            ("audio_proj_in", "proj_out", "time_embedder.linear_1", "token_refiner.refiner_blocks.0"),
            Naming(_H3_NAMES, swapped=("blocks.#.mlp.fc1", "token_refiner.blocks.#.mlp.fc1")),
            dropped=r"^rope\.inv_freq$",
            constants=_h3_frequencies,
        ),
    ),
)

_COSMOS_MODULATION = {"linear_1": "1", "linear_2": "2"}
_COSMOS_EDGES = {
    "time_embed.t_embedder": "t_embedder.1",
    "patch_embed.proj": "x_embedder.proj.1",
    "learnable_pos_embed": "extra_pos_embedder",
    "proj_out": "final_layer.linear",
}
_PREDICT2_ATTENTION = {**{f"to_{part}": f"{part}_proj" for part in "qkv"}, "to_out.0": "output_proj", **_QK_NORMS}
_PREDICT2_BLOCK = {
    **under("attn1", "self_attn", _PREDICT2_ATTENTION),
    **under("attn2", "cross_attn", _PREDICT2_ATTENTION),
    **under("ff", "mlp", feed_forward("layer1", "layer2")),
    **under("norm1", "adaln_modulation_self_attn", _COSMOS_MODULATION),
    **under("norm2", "adaln_modulation_cross_attn", _COSMOS_MODULATION),
    **under("norm3", "adaln_modulation_mlp", _COSMOS_MODULATION),
}
_PREDICT2_NAMES = {
    **_COSMOS_EDGES,
    **under("transformer_blocks.#", "blocks.#", _PREDICT2_BLOCK),
    **under("norm_out", "final_layer.adaln_modulation", _COSMOS_MODULATION),
    "time_embed.norm": "t_embedding_norm",
    "text_conditioner": "llm_adapter",  # Anima's.
}
_COSMOS1_ATTENTION = {**{f"to_{part}": f"to_{part}.0" for part in "qkv"}, "norm_q": "to_q.1", "norm_k": "to_k.1"}
_COSMOS1_BLOCK = {
    **under("attn1", "0.block.attn", _COSMOS1_ATTENTION),
    **under("attn2", "1.block.attn", _COSMOS1_ATTENTION),
    **under("ff", "2.block", feed_forward("layer1", "layer2")),
    **under("norm1", "0.adaLN_modulation", _COSMOS_MODULATION),
    **under("norm2", "1.adaLN_modulation", _COSMOS_MODULATION),
    **under("norm3", "2.adaLN_modulation", _COSMOS_MODULATION),
}
_COSMOS1_NAMES = {
    **_COSMOS_EDGES,
    **under("norm_out", "final_layer.adaLN_modulation", _COSMOS_MODULATION),
    "time_embed.norm": "affline_norm",
}
_COSMOS_SIGNATURE = ("time_embed.t_embedder", "patch_embed.proj", "proj_out", "transformer_blocks.0.ff.net.2")
_COSMOS_TRAINING_STATE = r"^(accum_|logvar\.|pos_embedder\.)|_extra_state$"


def _cosmos1_naming(modules: Collection[str]) -> Naming:
    """Its blocks are called "block0" and so on, which `#` does not stand for."""
    depth = 1
    while f"transformer_blocks.{depth}" in modules or f"blocks.block{depth}" in modules:
        depth += 1
    names = dict(_COSMOS1_NAMES)
    for block in range(depth):
        names |= under(f"transformer_blocks.{block}", f"blocks.block{block}.blocks", _COSMOS1_BLOCK)
    return Naming(names)


COSMOS = Family(
    "Cosmos",
    signatures=("blocks.#.mlp.layer1", "blocks.block0.blocks.#.block.layer1"),
    prefixes=("net.",),
    diffusers=(
        # Diffusers has one class for both, where only Cosmos 1 learns its positions.
        DiffusersModel(
            "Cosmos 1", (*_COSMOS_SIGNATURE, "learnable_pos_embed"), _cosmos1_naming, dropped=_COSMOS_TRAINING_STATE
        ),
        DiffusersModel(
            "Cosmos Predict 2",
            _COSMOS_SIGNATURE,
            Naming(_PREDICT2_NAMES),
            dropped=rf"{_COSMOS_TRAINING_STATE}|^llm_adapter\.",
            folder="text_conditioner",
        ),
    ),
)

_MOCHI_BLOCK = {
    **fused("attn1.to_{}", "attn.qkv_x"),
    **fused("attn1.add_{}_proj", "attn.qkv_y"),
    **{f"attn1.norm_{part}": f"attn.{part}_norm_x" for part in "qk"},
    **{f"attn1.norm_added_{part}": f"attn.{part}_norm_y" for part in "qk"},
    "attn1.to_out.0": "attn.proj_x",
    "attn1.to_add_out": "attn.proj_y",
    **under("ff", "mlp_x", feed_forward("w1", "w2")),
    **under("ff_context", "mlp_y", feed_forward("w1", "w2")),
    "norm1.linear": "mod_x",
    "norm1_context.linear": "mod_y",
}
_MOCHI_NAMES = {
    **under("transformer_blocks.#", "blocks.#", _MOCHI_BLOCK),
    **under("time_embed.timestep_embedder", "t_embedder.mlp", EMBEDDER),
    "time_embed.pooler": "t5_y_embedder",
    "time_embed.caption_proj": "t5_yproj",
    "patch_embed.proj": "x_embedder.proj",
    "norm_out.linear": "final_layer.mod",
    "proj_out": "final_layer.linear",
}


def _mochi_naming(modules: Collection[str]) -> Naming:
    """The last block's text has no output, and there diffusers has another name for its modulation."""
    last = 0
    while f"transformer_blocks.{last}.ff_context" in modules or f"blocks.{last}.mlp_y" in modules:
        last += 1
    names = _MOCHI_NAMES | {f"transformer_blocks.{last}.norm1_context.linear_1": f"blocks.{last}.mod_y"}
    return Naming(names, swapped=("final_layer.mod", "blocks.#.mlp_x.w1", "blocks.#.mlp_y.w1"))


MOCHI = Family(
    "Mochi",
    signatures=("t5_yproj",),
    diffusers=(DiffusersModel("Mochi", ("time_embed.caption_proj", "time_embed.pooler", "proj_out"), _mochi_naming),),
)

_COGVIDEO_BLOCK = {
    **{f"attn1.to_{part}": part for part in "qkv"},
    **{f"attn1.norm_{part}": f"norm_{part}" for part in "qk"},
    "attn1.to_out.0": "attn_out",
    "ff.net.0.proj": "ff_proj",
    "ff.net.2": "ff_out",
}
_COGVIDEO_NAMES = {
    **under("transformer_blocks.#", "blocks.#", _COGVIDEO_BLOCK),
    **{f"{kind}_embedding.linear_{n}": f"{kind}_embedding_linear_{n}" for kind in ("time", "ofs") for n in "12"},
}
COGVIDEO = Family(
    "CogVideoX",
    signatures=("time_embedding_linear_1",),
    diffusers=(
        DiffusersModel(
            "CogVideoX",
            ("patch_embed.text_proj", "norm_final", "transformer_blocks.0.attn1.to_q"),
            Naming(_COGVIDEO_NAMES),
            single_file=False,
        ),
    ),
)

KANDINSKY5 = Family(
    "Kandinsky 5",
    signatures=("visual_transformer_blocks.#.cross_attention.to_query",),
    diffusers=(DiffusersModel("Kandinsky 5", ("out_layer.out_layer", "visual_transformer_blocks"), single_file=False),),
)
