"""Stable Diffusion 3, the U-Nets of 1, 2, XL and Stable Video Diffusion, and Stable Cascade."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import count

from .family import Family
from .naming import EMBEDDER, DiffusersModel, Naming, Translator, feed_forward, fused, inside, modules_of, under

_JOINT_BLOCK = {
    **fused("attn.to_{}", "x_block.attn.qkv"),
    **fused("attn2.to_{}", "x_block.attn2.qkv"),
    **fused("attn.add_{}_proj", "context_block.attn.qkv"),
    **inside("attn", "x_block.attn", {"to_out.0": "proj", "norm_q": "ln_q", "norm_k": "ln_k"}),
    **inside("attn2", "x_block.attn2", {"to_out.0": "proj", "norm_q": "ln_q", "norm_k": "ln_k"}),
    **inside("attn", "context_block.attn", {"to_add_out": "proj", "norm_added_q": "ln_q", "norm_added_k": "ln_k"}),
    **under("ff", "x_block.mlp", feed_forward("fc1", "fc2")),
    **under("ff_context", "context_block.mlp", feed_forward("fc1", "fc2")),
    "norm1.linear": "x_block.adaLN_modulation.1",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
}
_SD3_NAMES = {
    **under("transformer_blocks.#", "joint_blocks.#", _JOINT_BLOCK),
    **under("time_text_embed.timestep_embedder", "t_embedder.mlp", EMBEDDER),
    **under("time_text_embed.text_embedder", "y_embedder.mlp", EMBEDDER),
    "pos_embed.proj": "x_embedder.proj",
    "pos_embed.pos_embed": "pos_embed",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}


def _sd3_naming(modules: Collection[str]) -> Naming:
    """The last block's text has no output, and there diffusers orders scale and shift as in the final layer."""
    blocks = {module.split(".")[1] for module in modules if module.startswith(("joint_blocks.", "transformer_blocks."))}
    last = {}
    for block in blocks:
        theirs, original = f"transformer_blocks.{block}", f"joint_blocks.{block}.context_block"
        if f"{theirs}.attn.to_add_out" not in modules and f"{original}.attn.proj" not in modules:
            last[f"{theirs}.norm1_context.linear"] = f"{original}.adaLN_modulation.1"
    return Naming({**_SD3_NAMES, **last}, swapped=("final_layer.adaLN_modulation.1", *last.values()))


_SD3_SIGNATURE = ("pos_embed.proj", "time_text_embed.text_embedder", "transformer_blocks.0.attn.add_q_proj", "proj_out")
SD3 = Family(
    "SD3",
    signatures=("joint_blocks.#.context_block.attn.qkv",),
    diffusers=(DiffusersModel("SD3", _SD3_SIGNATURE, _sd3_naming),),
)

_UNET_EDGES = {
    **under("time_embedding", "time_embed", EMBEDDER),
    "class_embedding.weight": "label_emb.weight",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_VIDEO_RESNET = {
    **{f"spatial_res_block.{key}": value for key, value in _RESNET.items()},
    **under("temporal_res_block", "time_stack", _RESNET),
}
_VIDEO_ATTENTION = {"temporal_transformer_blocks": "time_stack", **under("time_pos_embed", "time_pos_embed", EMBEDDER)}
_PROJECTION = re.compile(r"\.(to_[qkv]|to_out)(?:\.0)?$")


def _unet_units(modules: Collection[str]) -> Iterator[tuple[str, str]]:
    """Diffusers' name for each resnet, attention and resampler, and the original one.

    Diffusers numbers them by level, and the original in one run. `modules` may have either one's names.
    """

    def has(*names: str) -> bool:
        return any(name in modules for name in names)

    yield "mid_block.resnets.0", "middle_block.0"
    yield "mid_block.attentions.0", "middle_block.1"
    yield "mid_block.resnets.1", "middle_block.2"
    for side, blocks, first in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        level = place = 0
        for number in count(first):
            theirs, original = f"{side}_blocks.{level}", f"{blocks}.{number}"
            resnet, attention = f"{theirs}.resnets.{place}", f"{theirs}.attentions.{place}"
            resampler, place = f"{theirs}.{side}samplers.0.conv", place + 1
            if has(resnet, f"{original}.0.in_layers"):
                yield resnet, f"{original}.0"
                yield attention, f"{original}.1"
                is_last = side == "up" and has(resampler) and not has(f"{theirs}.resnets.{place}")
                if is_last or has(f"{original}.1.conv", f"{original}.2.conv"):
                    yield resampler, f"{original}.{2 if has(attention, f'{original}.2.conv') else 1}.conv"
                    level, place = level + 1, 0
            elif has(resampler, f"{original}.0.op"):
                yield resampler, f"{original}.0.op"
                level, place = level + 1, 0
            else:
                break


def _unet_naming(modules: Collection[str], is_video: bool = False) -> Naming:
    # XL's extra embedding and unCLIP's have one original name. Only unCLIP's has attention at its first level.
    is_unclip = "class_embedding" in modules or ("input_blocks.1.1" in modules and "add_embedding" not in modules)
    names = _UNET_EDGES | under(
        "class_embedding" if is_unclip and not is_video else "add_embedding", "label_emb.0", EMBEDDER
    )
    for theirs, original in _unet_units(modules):
        if ".resnets." in theirs:
            names |= under(theirs, original, _VIDEO_RESNET if is_video else _RESNET)
        else:
            names |= under(theirs, original, _VIDEO_ATTENTION if is_video and ".attentions." in theirs else {})
    return Naming(names)


def _unet_lora_names(modules: Collection[str]) -> Iterator[Naming]:
    for embedding in ("class_embedding", "add_embedding"):
        yield Naming(under(embedding, "label_emb.0", EMBEDDER))
    # Diffusers' first LoRAs belonged to an attention's processor.
    translator = Translator(_unet_naming(modules_of(modules)), to_original=False)
    yield Naming({_PROJECTION.sub(r".processor.\1", translator.find(name).targets[0]): name for name in modules})


_UNET_SIGNATURE = ("conv_out", "conv_in", "time_embedding.linear_1", "*.attn2.to_k")
UNET = Family(
    "Stable Diffusion",
    signatures=("input_blocks.#.#.emb_layers.#",),
    diffusers=(
        DiffusersModel(
            "Stable Video Diffusion",
            (*_UNET_SIGNATURE, "*.time_mixer"),
            lambda modules: _unet_naming(modules, is_video=True),
            single_file=False,
        ),
        DiffusersModel("Stable Diffusion", _UNET_SIGNATURE, _unet_naming),
    ),
    other_names=_unet_lora_names,
)


def _cascade_naming(modules: Collection[str]) -> Naming:
    """Stability's files have torch's fused attention, and those that ComfyUI saves have its parts."""
    is_stage_b = "clip_txt_mapper" not in modules
    names: dict[str, str | tuple[str, ...]] = {"clip_txt_pooled_mapper": "clip_mapper"} if is_stage_b else {}
    for attention in (module for module in modules if module.endswith(".attention")):
        names |= under(attention, f"{attention}.attn", {"to_out.0": "out_proj"})
        if f"{attention}.attn.in_proj_weight" in modules:
            for kind in ("weight", "bias"):
                names |= fused(f"{attention}.to_{{}}.{kind}", f"{attention}.attn.in_proj_{kind}")
    return Naming(names)


CASCADE = Family(
    "Stable Cascade",
    signatures=("down_blocks.#.#.channelwise.#",),
    diffusers=(
        DiffusersModel(
            "Stable Cascade",
            ("clf.1", "*.attention.to_q"),
            _cascade_naming,
            original_signature=("clf.1", "*.attention.attn"),
        ),
    ),
)
