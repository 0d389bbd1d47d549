"""Wan 2.1 and 2.2, with VACE, S2V, HuMo and Animate."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..checkpoint import TensorSpec
from .family import Family, Naming, Renaming, Spec, under

_ATTENTION = {
    **{f"to_{part}": part for part in "qkv"},
    "to_out.0": "o",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
}
_BLOCK = {
    **under("attn1", "self_attn", _ATTENTION),
    **under("attn2", "cross_attn", _ATTENTION),
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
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
    "conv1.act_fn": "conv1.1",
    "conv2": "conv2.1",
    "conv2.act_fn": "conv2.2",
    "conv_skip": "skip.1",
}
_ANIMATE = {
    **under("face_adapter.#", "face_adapter.fuser_blocks.#", _FACE),
    **{f"face_encoder.{conv}": f"face_encoder.{conv}.conv" for conv in ("conv1_local", "conv2", "conv3")},
    "motion_encoder.motion_synthesis_weight": "motion_encoder.dec.direction.weight",
    "motion_encoder.motion_network.#": "motion_encoder.enc.fc.#",
    "motion_encoder.conv_in": f"{_MOTION_CONVS}.0.0",
    "motion_encoder.conv_in.act_fn": f"{_MOTION_CONVS}.0.1",
    "motion_encoder.conv_out": f"{_MOTION_CONVS}.8",
    **{
        f"motion_encoder.res_blocks.{block - 1}.{key}": f"{_MOTION_CONVS}.{block}.{value}"
        for block in _MOTION_BLOCKS
        for key, value in _MOTION_BLOCK.items()
    },
}
_NAMES = {
    **under("condition_embedder.time_embedder", "time_embedding", {"linear_1": "0", "linear_2": "2"}),
    **under("condition_embedder.text_embedder", "text_embedding", {"linear_1": "0", "linear_2": "2"}),
    **under("condition_embedder.image_embedder", "img_emb", _IMAGE | {"pos_embed": "emb_pos"}),
    "condition_embedder.time_proj": "time_projection.1",
    "proj_out": "head.head",
    "scale_shift_table": "head.modulation",
    **under("blocks.#", "blocks.#", _BLOCK),
    **under("vace_blocks.#", "vace_blocks.#", _BLOCK | {"proj_in": "before_proj", "proj_out": "after_proj"}),
    **_ANIMATE,
}
_BLUR_TAPS = (0.125, 0.375, 0.375, 0.125)


def _restore_motion_encoder(specs: dict[str, Spec], prefix: str) -> None:
    """Diffusers flattens Animate's activation biases, and does not save its fixed blur kernels."""
    convs = prefix + _MOTION_CONVS
    for key, spec in list(specs.items()):
        if key.startswith(convs) and key.endswith(".bias") and isinstance(spec, TensorSpec) and len(spec.shape) == 1:
            specs[key] = _as_channels(spec)
    blur = TensorSpec((4, 4), torch.float32, 64, lambda: torch.outer(*[torch.tensor(_BLUR_TAPS)] * 2))
    for block in _MOTION_BLOCKS:
        if f"{convs}.{block}.skip.1.weight" in specs:
            specs[f"{convs}.{block}.conv2.0.kernel"] = specs[f"{convs}.{block}.skip.0.kernel"] = blur


def _as_channels(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(1, *spec.shape, 1, 1), load=lambda: spec.load().view(1, -1, 1, 1))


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
    diffusers=Naming(_NAMES),
    renaming=Renaming(
        ("condition_embedder.time_proj.weight", "patch_embedding.weight", "blocks.0.attn1.to_q.weight"),
        finish=_restore_motion_encoder,
    ),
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
