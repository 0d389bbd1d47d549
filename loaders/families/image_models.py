"""Transformers for pictures, other than Flux's kin and Stable Diffusion."""

from __future__ import annotations

from collections.abc import Collection

import torch

from .family import Family
from .naming import EMBEDDER, Config, DiffusersModel, Naming, Rows, feed_forward, fused, inside, under

_QK_NORMS = {"norm_q": "q_norm", "norm_k": "k_norm"}
_FINAL_MODULATION = "final_layer.adaLN_modulation.1"


def _in_each(stacks: dict[str, str], names: Rows) -> dict[str, str | tuple[str, ...]]:
    """The same rows in the blocks of several stacks."""
    rows: dict[str, str | tuple[str, ...]] = {}
    for theirs, original in stacks.items():
        rows |= under(f"{theirs}.#", f"{original}.#", names)
    return rows


_LUMINA_ATTENTION = {**fused("to_{}", "qkv"), "to_out.0": "out", **_QK_NORMS}
_LUMINA_BLOCK = {
    **under("attn", "attention", _LUMINA_ATTENTION),
    **{f"feed_forward.linear_{n}": f"feed_forward.w{n}" for n in "123"},
    "norm2": "attention_norm2",
}
_LUMINA_MODULATION = {"norm1.norm": "attention_norm1", "norm1.linear": "adaLN_modulation.1"}
_LUMINA_NAMES = {
    **_in_each({"layers": "layers", "noise_refiner": "noise_refiner"}, _LUMINA_BLOCK | _LUMINA_MODULATION),
    **_in_each({"context_refiner": "context_refiner"}, _LUMINA_BLOCK | {"norm1": "attention_norm1"}),
    **under("time_caption_embed.timestep_embedder", "t_embedder.mlp", EMBEDDER),
    "time_caption_embed.caption_embedder": "cap_embedder",
    **under("norm_out", "final_layer", {"linear_1": "adaLN_modulation.1", "linear_2": "linear"}),
}
_Z_IMAGE_STACKS = {stack: stack for stack in ("layers", "context_refiner", "noise_refiner", "siglip_refiner")}
_Z_IMAGE_NAMES = {
    **_in_each(_Z_IMAGE_STACKS, under("attention", "attention", _LUMINA_ATTENTION)),
    "all_x_embedder.2-1": "x_embedder",
    "all_final_layer.2-1": "final_layer",
}
Z_IMAGE = Family(
    "Z-Image",
    signatures=("noise_refiner.#.feed_forward.w1",),
    sensitive=(r"\w+_refiner",),  # All of the input passes through these few blocks first.
    stacks=(r"\w+_refiner",),
    diffusers=(
        DiffusersModel(
            "Z-Image",
            ("all_final_layer.2-1.linear", "layers.0.adaLN_modulation.0", "noise_refiner.0.attention.to_q"),
            Naming(_Z_IMAGE_NAMES),
            dropped=r"^norm_final\.",
        ),
        DiffusersModel(
            "Lumina 2",
            # OmniGen 2's original names are diffusers' for Lumina.
            ("norm_out.linear_2", "noise_refiner.0.norm1.linear", "layers.0.attn.to_q", "!ref_image_patch_embedder"),
            Naming(_LUMINA_NAMES),
            dropped=r"^norm_final\.",
        ),
    ),
)

# With Boogu-Image. Both begin with refiners as Z-Image does.
OMNIGEN2 = Family(
    "OmniGen 2",
    signatures=("ref_image_patch_embedder",),
    sensitive=Z_IMAGE.sensitive,
    stacks=Z_IMAGE.stacks,
)

_ZERO_TIMESTEP_MARK = "__index_timestep_zero__"


def _qwen_marks(_: Collection[str], config: Config) -> dict[str, torch.Tensor]:
    """ComfyUI tells Edit 2511 from the earlier editors by this key."""
    return {_ZERO_TIMESTEP_MARK: torch.empty(0, device="cpu")} if config.get("zero_cond_t") else {}


QWEN_IMAGE = Family(
    "Qwen-Image",
    signatures=("transformer_blocks.#.img_mod.#",),
    kept=("time_text_embed", "norm_out"),
    diffusers=(
        DiffusersModel(
            "Qwen-Image",
            ("txt_norm.weight", "proj_out", "transformer_blocks.0.img_mlp.net"),
            dropped=f"^{_ZERO_TIMESTEP_MARK}$",
            constants=_qwen_marks,
        ),
    ),
)

_KREA2_STACKS = {
    "transformer_blocks": "blocks",
    "text_fusion.layerwise_blocks": "txtfusion.layerwise_blocks",
    "text_fusion.refiner_blocks": "txtfusion.refiner_blocks",
}
_KREA2_BLOCK = {
    **{f"attn.to_{part}": f"attn.w{part}" for part in "qkv"},
    **{f"attn.norm_{part}.weight": f"attn.qknorm.{part}norm.scale" for part in "qk"},
    "attn.to_gate": "attn.gate",
    "attn.to_out.0": "attn.wo",
    "ff": "mlp",
    "norm1.weight": "prenorm.scale",
    "norm2.weight": "postnorm.scale",
    "scale_shift_table": "mod.lin",
}
_KREA2_NAMES = {
    **_in_each(_KREA2_STACKS, _KREA2_BLOCK),
    "img_in": "first",
    **under("time_embed", "tmlp", EMBEDDER),
    **under("txt_in", "txtmlp", {"norm.weight": "0.scale", "linear_1": "1", "linear_2": "3"}),
    "time_mod_proj": "tproj.1",
    "text_fusion": "txtfusion",
    **under("final_layer", "last", {"norm.weight": "norm.scale", "scale_shift_table": "modulation.lin"}),
}
KREA2 = Family(
    "Krea 2",
    signatures=("txtfusion.projector",),
    diffusers=(
        DiffusersModel(
            "Krea 2",
            ("text_fusion.projector", "final_layer.linear"),
            Naming(_KREA2_NAMES, shapes={"blocks.#.mod.lin": ((6, -1), (-1,))}),
        ),
    ),
    other_names=lambda _: [Naming(_in_each(_KREA2_STACKS, {"attn.to_out": "attn.wo"}))],
)

_IDEOGRAM_NAMES = inside("layers.#.attention", "layers.#.attention", fused("to_{}", "qkv") | {"to_out.0": "o"})
IDEOGRAM = Family(
    "Ideogram 4",
    signatures=("embed_image_indicator",),
    diffusers=(
        DiffusersModel(
            "Ideogram 4",
            ("embed_image_indicator", "layers.0.attention.to_q"),
            Naming(_IDEOGRAM_NAMES),
            single_file=False,
            dropped=r"\.comfy_attention\.config$",
        ),
    ),
)

_AURA_MLP = {"linear_1": "c_fc1", "linear_2": "c_fc2", "out_projection": "c_proj"}
_AURA_JOINT_BLOCK = {
    **{f"attn.to_{part}": f"attn.w2{part}" for part in "qkv"},
    **{f"attn.add_{part}_proj": f"attn.w1{part}" for part in "qkv"},
    "attn.to_out.0": "attn.w2o",
    "attn.to_add_out": "attn.w1o",
    **under("ff", "mlpX", _AURA_MLP),
    **under("ff_context", "mlpC", _AURA_MLP),
    "norm1.linear": "modX.1",
    "norm1_context.linear": "modC.1",
}
_AURA_SINGLE_BLOCK = {
    **{f"attn.to_{part}": f"attn.w1{part}" for part in "qkv"},
    "attn.to_out.0": "attn.w1o",
    **under("ff", "mlp", _AURA_MLP),
    "norm1.linear": "modCX.1",
}
_AURA_NAMES = {
    **under("joint_transformer_blocks.#", "double_layers.#", _AURA_JOINT_BLOCK),
    **under("single_transformer_blocks.#", "single_layers.#", _AURA_SINGLE_BLOCK),
    **under("time_step_proj", "t_embedder.mlp", EMBEDDER),
    "context_embedder": "cond_seq_linear",
    "pos_embed.pos_embed": "positional_encoding",
    "pos_embed.proj": "init_x_linear",
    "norm_out.linear": "modF.1",
    "proj_out": "final_linear",
}
AURAFLOW = Family(
    "AuraFlow",
    signatures=("double_layers.#.attn.w1q",),
    diffusers=(
        DiffusersModel(
            "AuraFlow",
            ("joint_transformer_blocks.0.attn.add_q_proj", "time_step_proj", "proj_out"),
            Naming(_AURA_NAMES, swapped=("modF.1",)),
        ),
    ),
)

_PIXART_BLOCK = {
    **under("attn1", "attn", fused("to_{}", "qkv") | {"to_out.0": "proj"}),
    **under("attn2", "cross_attn", fused("to_{}", "kv_linear", "kv") | {"to_q": "q_linear", "to_out.0": "proj"}),
    **under("ff", "mlp", feed_forward("fc1", "fc2")),
}
_PIXART_NAMES = {
    **under("transformer_blocks.#", "blocks.#", _PIXART_BLOCK),
    **under("adaln_single.emb.timestep_embedder", "t_embedder.mlp", EMBEDDER),
    **under("adaln_single.emb.resolution_embedder", "csize_embedder.mlp", EMBEDDER),
    **under("adaln_single.emb.aspect_ratio_embedder", "ar_embedder.mlp", EMBEDDER),
    **under("caption_projection", "y_embedder", {"linear_1": "y_proj.fc1", "linear_2": "y_proj.fc2"}),
    "adaln_single.linear": "t_block.1",
    "pos_embed.proj": "x_embedder.proj",
    "proj_out": "final_layer.linear",
    "scale_shift_table": "final_layer.scale_shift_table",
}
PIXART = Family(
    "PixArt",
    signatures=("blocks.#.cross_attn.kv_linear",),
    diffusers=(
        DiffusersModel(
            "PixArt",
            ("adaln_single.linear", "pos_embed.proj", "caption_projection", "proj_out", "!temporal_transformer_blocks"),
            Naming(_PIXART_NAMES),
            single_file=False,
            dropped=r"^(pos_embed|y_embedder\.y_embedding)$",
        ),
    ),
)

_HUNYUAN_DIT_BLOCK = {
    **under("attn1", "attn1", {**fused("to_{}", "Wqkv"), "to_out.0": "out_proj", **_QK_NORMS}),
    **under(
        "attn2", "attn2", {**fused("to_{}", "kv_proj", "kv"), "to_q": "q_proj", "to_out.0": "out_proj", **_QK_NORMS}
    ),
    **under("ff", "mlp", feed_forward("fc1", "fc2")),
    "norm1.norm": "norm1",
    "norm1.linear": "default_modulation.1",
    "norm2": "norm3",
    "norm3": "norm2",
}
_HUNYUAN_DIT_NAMES = {
    **under("blocks.#", "blocks.#", _HUNYUAN_DIT_BLOCK),
    **under("text_embedder", "mlp_t5", EMBEDDER),
    **under("time_extra_emb.timestep_embedder", "t_embedder.mlp", EMBEDDER),
    **under("time_extra_emb.extra_embedder", "extra_embedder", EMBEDDER),
    "time_extra_emb.pooler": "pooler",
    "time_extra_emb.style_embedder": "style_embedder",
    "pos_embed.proj": "x_embedder.proj",
    "norm_out.linear": _FINAL_MODULATION,
    "proj_out": "final_layer.linear",
}
HUNYUAN_DIT = Family(
    "HunyuanDiT",
    signatures=("mlp_t5.#",),
    diffusers=(
        DiffusersModel(
            "HunyuanDiT",
            ("time_extra_emb.pooler", "text_embedder", "proj_out"),
            Naming(_HUNYUAN_DIT_NAMES, swapped=(_FINAL_MODULATION,)),
            single_file=False,
        ),
    ),
)

# These have the same names in diffusers.
HIDREAM = Family(
    "HiDream",
    signatures=("double_stream_blocks.#.block.attn1.to_q",),
    diffusers=(DiffusersModel("HiDream", ("caption_projection.0.linear", "double_stream_blocks", "final_layer")),),
)
ERNIE = Family(
    "ERNIE-Image",
    signatures=("final_norm.linear",),
    diffusers=(DiffusersModel("ERNIE-Image", ("final_linear", "layers.0.mlp.linear_fc2")),),
)
JOYIMAGE = Family(
    "JoyImage",
    signatures=("double_blocks.#.attn.img_attn_qkv",),
    diffusers=(DiffusersModel("JoyImage", ("double_blocks.0.attn.img_attn_qkv", "proj_out"), single_file=False),),
)
