"""Original Wan and Flux keys under diffusers' names. `test_key_names.py` checks these rules against diffusers."""

import re

import torch

_WAN = [
    (r"^time_embedding\.0", "condition_embedder.time_embedder.linear_1"),
    (r"^time_embedding\.2", "condition_embedder.time_embedder.linear_2"),
    (r"^text_embedding\.0", "condition_embedder.text_embedder.linear_1"),
    (r"^text_embedding\.2", "condition_embedder.text_embedder.linear_2"),
    (r"^time_projection\.1", "condition_embedder.time_proj"),
    (r"^head\.head", "proj_out"),
    (r"(^head\.)?modulation", "scale_shift_table"),
    (r"attn\.([qkv])\.", r"attn.to_\1."),
    (r"attn\.o\.", "attn.to_out.0."),
    ("self_attn", "attn1"),
    ("cross_attn", "attn2"),
    (r"ffn\.0", "ffn.net.0.proj"),
    (r"ffn\.2", "ffn.net.2"),
    ("norm3", "norm2"),
]
_FLUX = [
    ("^img_in", "x_embedder"),
    ("^txt_in", "context_embedder"),
    ("^time_in", "time_text_embed.timestep_embedder"),
    ("^vector_in", "time_text_embed.text_embedder"),
    (r"\.in_layer", ".linear_1"),
    (r"\.out_layer", ".linear_2"),
    (r"^final_layer\.linear", "proj_out"),
    (r"^final_layer\.adaLN_modulation\.1", "norm_out.linear"),
    ("^double_blocks", "transformer_blocks"),
    ("^single_blocks", "single_transformer_blocks"),
    (r"img_mod\.lin", "norm1.linear"),
    (r"txt_mod\.lin", "norm1_context.linear"),
    (r"modulation\.lin", "norm.linear"),
    (r"img_attn\.proj", "attn.to_out.0"),
    (r"txt_attn\.proj", "attn.to_add_out"),
    (r"txt_attn\.norm\.(q|k)\w+\.scale", r"attn.norm_added_\1.weight"),
    (r"(img_attn\.)?norm\.(q|k)\w+\.scale", r"attn.norm_\2.weight"),
    (r"mlp\.0", "mlp.0.proj"),
    ("img_mlp", "ff.net"),
    ("txt_mlp", "ff_context.net"),
    ("linear2", "proj_out"),
]
_FUSED = {
    "img_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
}


def diffusers_sources(state):
    """For each diffusers key, the original key and its rows. A model that is not Wan or Flux keeps its keys."""
    rules = _WAN if "head.modulation" in state else _FLUX if "img_in.weight" in state else []
    sources = {}
    for original, tensor in state.items():
        key = original
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        fused = next((name for name in _FUSED if name in key), None) if rules else None
        if fused:
            width = state["img_in.bias"].numel()
            for index, part in enumerate(_FUSED[fused]):
                rows = slice(index * width, None if index == 3 else (index + 1) * width)
                sources[key.replace(fused, part)] = original, rows
        elif key.startswith("norm_out"):
            sources[key] = original, torch.cat(torch.arange(len(tensor)).chunk(2)[::-1])
        else:
            sources[key] = original, ...
    return sources


def to_diffusers(state):
    return {key: state[original][rows].clone() for key, (original, rows) in diffusers_sources(state).items()}


def from_diffusers(renamed, like):
    state = {key: torch.empty_like(tensor) for key, tensor in like.items()}
    for key, (original, rows) in diffusers_sources(like).items():
        state[original][rows] = renamed[key]
    return state
