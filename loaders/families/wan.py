"""Wan 2.1 and 2.2, with VACE, S2V, HuMo, Animate and Animate 2."""

from __future__ import annotations

from collections.abc import Collection

import torch

from .family import Family
from .naming import EMBEDDER, Config, DiffusersModel, Naming, feed_forward, under

_ATTENTION = {
    **{f"to_{part}": part for part in "qkv"},
    "to_out.0": "o",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
}
_BLOCK = {
    **under("attn1", "self_attn", _ATTENTION),
    **under("attn2", "cross_attn", _ATTENTION),
    **under("ffn", "ffn", feed_forward("0", "2")),
    "norm2": "norm3",
    "scale_shift_table": "modulation",
}
_IMAGE = {"norm1": "proj.0", "ff.net.0.proj": "proj.1", "ff.net.2": "proj.3", "norm2": "proj.4"}
_FACE = {
    "to_q": "linear1_q",
    "to_k": "linear1_kv",
    "to_v": "linear1_kv",
    "to_out": "linear2",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
_MOTION_CONVS = "motion_encoder.enc.net_app.convs"
_MOTION_BLOCKS = range(1, 8)
_MOTION_BLOCK = {
    "conv1": "conv1.0",
    "conv1.act_fn.bias": "conv1.1.bias",
    "conv2": "conv2.1",
    "conv2.act_fn.bias": "conv2.2.bias",
    "conv_skip": "skip.1",
}
_ANIMATE = {
    **under("face_adapter.#", "face_adapter.fuser_blocks.#", _FACE),
    **{f"face_encoder.{conv}": f"face_encoder.{conv}.conv" for conv in ("conv1_local", "conv2", "conv3")},
    "motion_encoder.motion_synthesis_weight": "motion_encoder.dec.direction.weight",
    "motion_encoder.motion_network.#": "motion_encoder.enc.fc.#",
    "motion_encoder.conv_in": f"{_MOTION_CONVS}.0.0",
    "motion_encoder.conv_in.act_fn.bias": f"{_MOTION_CONVS}.0.1.bias",
    "motion_encoder.conv_out": f"{_MOTION_CONVS}.8",
    **{
        f"motion_encoder.res_blocks.{block - 1}.{key}": f"{_MOTION_CONVS}.{block}.{value}"
        for block in _MOTION_BLOCKS
        for key, value in _MOTION_BLOCK.items()
    },
}
_NAMES = {
    **under("condition_embedder.time_embedder", "time_embedding", EMBEDDER),
    **under("condition_embedder.text_embedder", "text_embedding", EMBEDDER),
    **under("condition_embedder.image_embedder", "img_emb", _IMAGE | {"pos_embed": "emb_pos"}),
    "condition_embedder.time_proj": "time_projection.1",
    "proj_out": "head.head",
    "scale_shift_table": "head.modulation",
    **under("blocks.#", "blocks.#", _BLOCK),
    **under("vace_blocks.#", "vace_blocks.#", _BLOCK | {"proj_in": "before_proj", "proj_out": "after_proj"}),
    **_ANIMATE,
}
# Diffusers flattens the biases of Animate's activations.
_FLATTENED = {str(value): ((-1,), (1, -1, 1, 1)) for key, value in _ANIMATE.items() if key.endswith(".act_fn.bias")}
_BLUR_TAPS = (0.125, 0.375, 0.375, 0.125)


def _blur_kernels(modules: Collection[str], _: Config) -> dict[str, torch.Tensor]:
    """Animate's, which diffusers does not save."""
    blocks = [f"{_MOTION_CONVS}.{block}" for block in _MOTION_BLOCKS if f"{_MOTION_CONVS}.{block}.skip" in modules]
    taps = torch.tensor(_BLUR_TAPS, device="cpu")
    return {f"{block}.{conv}.0.kernel": torch.outer(taps, taps) for block in blocks for conv in ("conv2", "skip")}


_WAN = DiffusersModel(
    "Wan",
    ("condition_embedder.time_proj", "patch_embedding", "blocks.0.attn1.to_q"),
    Naming(_NAMES, shapes=_FLATTENED),
    dropped=r"\.0\.kernel$|\.norm_added_q\.",
    constants=_blur_kernels,
)
_ANIMATE_2 = DiffusersModel(
    "Wan Animate 2",
    ("head.head", "patch_embedding", "blocks.0.self_attn.to_q"),
    Naming(
        under("blocks.#.self_attn", "blocks.#.self_attn", _ATTENTION)
        | under("blocks.#.cross_attn", "blocks.#.cross_attn", _ATTENTION)
    ),
    header_mark="animate2",
    spellings=((r"^(blocks\.\d+)\.block\.", r"\1."),),
    header=lambda _: {"model_type": "animate2"},
)

WAN = Family(
    "Wan",
    signatures=(
        "blocks.#.cross_attn.o",
        "vace_blocks.#.after_proj",
        "vace_blocks.#.proj_out",
        "condition_embedder.time_proj",
    ),
    kept=("time_projection", "head", "before_proj", "after_proj", "face_encoder", "motion_encoder"),
    sensitive=("injector_adain_layers",),  # S2V's modulation.
    stacks=("injector",),  # S2V's audio attention.
    diffusers=(_ANIMATE_2, _WAN),
    optional=(
        "k_img",
        "v_img",
        "norm_k_img",
        "add_[kv]_proj",
        "norm_added_k",
        "img_emb",
        "image_embedder",
        "patch_embedding",
    ),
)
