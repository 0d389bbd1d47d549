"""Diffusers' names for Wan and Flux, and the original ones that the hosts load.

A row maps a module, or one whole key, to its original name. `#` stands for a block's number. Where several modules
map to one, they are its parts in row order.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str
    signature: tuple[str, ...]  # Keys that only this family has together.
    names: dict[str, str]
    swapped: tuple[str, ...] = ()  # Original names whose two halves of rows diffusers has the other way round.


def _under(theirs: str, original: str, names: dict[str, str]) -> dict[str, str]:
    return {f"{theirs}.{key}": f"{original}.{value}" for key, value in names.items()}


_WAN_ATTENTION = {
    **{f"to_{part}": part for part in "qkv"},
    "to_out.0": "o",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
}
_WAN_BLOCK = {
    **_under("attn1", "self_attn", _WAN_ATTENTION),
    **_under("attn2", "cross_attn", _WAN_ATTENTION),
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    "scale_shift_table": "modulation",
}
_WAN_IMAGE = {"norm1": "proj.0", "ff.net.0.proj": "proj.1", "ff.net.2": "proj.3", "norm2": "proj.4"}
_WAN_FACE = {
    "to_q": "linear1_q",
    "to_k": "linear1_kv",
    "to_v": "linear1_kv",
    "to_out": "linear2",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
MOTION_CONVS = "motion_encoder.enc.net_app.convs"
MOTION_BLOCKS = range(1, 8)
_MOTION_BLOCK = {
    "conv1": "conv1.0",
    "conv1.act_fn": "conv1.1",
    "conv2": "conv2.1",
    "conv2.act_fn": "conv2.2",
    "conv_skip": "skip.1",
}
_WAN_ANIMATE = {
    **_under("face_adapter.#", "face_adapter.fuser_blocks.#", _WAN_FACE),
    **{f"face_encoder.{conv}": f"face_encoder.{conv}.conv" for conv in ("conv1_local", "conv2", "conv3")},
    "motion_encoder.motion_synthesis_weight": "motion_encoder.dec.direction.weight",
    "motion_encoder.motion_network.#": "motion_encoder.enc.fc.#",
    "motion_encoder.conv_in": f"{MOTION_CONVS}.0.0",
    "motion_encoder.conv_in.act_fn": f"{MOTION_CONVS}.0.1",
    "motion_encoder.conv_out": f"{MOTION_CONVS}.8",
    **{
        f"motion_encoder.res_blocks.{block - 1}.{key}": f"{MOTION_CONVS}.{block}.{value}"
        for block in MOTION_BLOCKS
        for key, value in _MOTION_BLOCK.items()
    },
}
WAN = Family(
    "Wan",
    ("condition_embedder.time_proj.weight", "patch_embedding.weight", "blocks.0.attn1.to_q.weight"),
    {
        **_under("condition_embedder.time_embedder", "time_embedding", {"linear_1": "0", "linear_2": "2"}),
        **_under("condition_embedder.text_embedder", "text_embedding", {"linear_1": "0", "linear_2": "2"}),
        **_under("condition_embedder.image_embedder", "img_emb", _WAN_IMAGE | {"pos_embed": "emb_pos"}),
        "condition_embedder.time_proj": "time_projection.1",
        "proj_out": "head.head",
        "scale_shift_table": "head.modulation",
        **_under("blocks.#", "blocks.#", _WAN_BLOCK),
        **_under("vace_blocks.#", "vace_blocks.#", _WAN_BLOCK | {"proj_in": "before_proj", "proj_out": "after_proj"}),
        **_WAN_ANIMATE,
    },
)

_EMBEDDER = {"linear_1": "in_layer", "linear_2": "out_layer"}
_FLUX_DOUBLE = {
    **{f"attn.to_{part}": "img_attn.qkv" for part in "qkv"},
    **{f"attn.add_{part}_proj": "txt_attn.qkv" for part in "qkv"},
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
}
_FLUX_SINGLE = {"attn.norm_q.weight": "norm.query_norm.scale", "attn.norm_k.weight": "norm.key_norm.scale"}
_FINAL_MODULATION = "final_layer.adaLN_modulation.1"
_FLUX = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "norm_out.linear": _FINAL_MODULATION,
    "proj_out": "final_layer.linear",
    **_under("transformer_blocks.#", "double_blocks.#", _FLUX_DOUBLE),
    **_under("single_transformer_blocks.#", "single_blocks.#", _FLUX_SINGLE),
}
_FLUX_SIGNATURE = ("x_embedder.weight", "context_embedder.weight", "norm_out.linear.weight")
FLUX = Family(
    "Flux",
    (
        *_FLUX_SIGNATURE,
        "time_text_embed.timestep_embedder.linear_1.weight",
        "single_transformer_blocks.0.proj_mlp.weight",
    ),
    {
        **_FLUX,
        **_under("time_text_embed.timestep_embedder", "time_in", _EMBEDDER),
        **_under("time_text_embed.text_embedder", "vector_in", _EMBEDDER),
        **_under("time_text_embed.guidance_embedder", "guidance_in", _EMBEDDER),
        **_under("transformer_blocks.#.ff.net", "double_blocks.#.img_mlp", {"0.proj": "0", "2": "2"}),
        **_under("transformer_blocks.#.ff_context.net", "double_blocks.#.txt_mlp", {"0.proj": "0", "2": "2"}),
        "transformer_blocks.#.norm1.linear": "double_blocks.#.img_mod.lin",
        "transformer_blocks.#.norm1_context.linear": "double_blocks.#.txt_mod.lin",
        **{f"single_transformer_blocks.#.attn.to_{part}": "single_blocks.#.linear1" for part in "qkv"},
        "single_transformer_blocks.#.proj_mlp": "single_blocks.#.linear1",
        "single_transformer_blocks.#.proj_out": "single_blocks.#.linear2",
        "single_transformer_blocks.#.norm.linear": "single_blocks.#.modulation.lin",
    },
    (_FINAL_MODULATION,),
)
FLUX2 = Family(
    "Flux 2",
    (*_FLUX_SIGNATURE, "double_stream_modulation_img.linear.weight"),
    {
        **_FLUX,
        **_under("time_guidance_embed.timestep_embedder", "time_in", _EMBEDDER),
        **_under("time_guidance_embed.guidance_embedder", "guidance_in", _EMBEDDER),
        **_under("transformer_blocks.#.ff", "double_blocks.#.img_mlp", {"linear_in": "0", "linear_out": "2"}),
        **_under("transformer_blocks.#.ff_context", "double_blocks.#.txt_mlp", {"linear_in": "0", "linear_out": "2"}),
        "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
        "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
        "single_stream_modulation.linear": "single_stream_modulation.lin",
        "single_transformer_blocks.#.attn.to_qkv_mlp_proj": "single_blocks.#.linear1",
        "single_transformer_blocks.#.attn.to_out": "single_blocks.#.linear2",
    },
    (_FINAL_MODULATION,),
)
FAMILIES = (WAN, FLUX, FLUX2)
