"""Stable Diffusion 3, and the U-Nets of 1, 2 and XL."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from .family import Family, Naming, under

_EMBEDDER = {"linear_1": "0", "linear_2": "2"}
_BLOCK = {
    **{f"attn.to_{part}": "x_block.attn.qkv" for part in "qkv"},
    **{f"attn2.to_{part}": "x_block.attn2.qkv" for part in "qkv"},
    **{f"attn.add_{part}_proj": "context_block.attn.qkv" for part in "qkv"},
    **under("attn", "x_block.attn", {"to_out.0": "proj", "norm_q": "ln_q", "norm_k": "ln_k"}),
    **under("attn2", "x_block.attn2", {"to_out.0": "proj", "norm_q": "ln_q", "norm_k": "ln_k"}),
    **under("attn", "context_block.attn", {"to_add_out": "proj", "norm_added_q": "ln_q", "norm_added_k": "ln_k"}),
    **under("ff.net", "x_block.mlp", {"0.proj": "fc1", "2": "fc2"}),
    **under("ff_context.net", "context_block.mlp", {"0.proj": "fc1", "2": "fc2"}),
    "norm1.linear": "x_block.adaLN_modulation.1",
}
_SD3_NAMES = {
    **under("transformer_blocks.#", "joint_blocks.#", _BLOCK),
    **under("time_text_embed.timestep_embedder", "t_embedder.mlp", _EMBEDDER),
    **under("time_text_embed.text_embedder", "y_embedder.mlp", _EMBEDDER),
    "pos_embed.proj": "x_embedder.proj",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}
_TEXT_MODULATION = "joint_blocks.{}.context_block.adaLN_modulation.1"


def _text_modulation(modules: Collection[str]) -> Iterator[Naming]:
    """The last block's text has no output, and there diffusers orders scale and shift as in the final layer."""
    blocks = {module.split(".")[1] for module in modules if module.startswith("joint_blocks.")}
    names = {f"transformer_blocks.{block}.norm1_context.linear": _TEXT_MODULATION.format(block) for block in blocks}
    last = [block for block in blocks if f"joint_blocks.{block}.context_block.attn.proj" not in modules]
    yield Naming(names, swapped=tuple(map(_TEXT_MODULATION.format, last)))


SD3 = Family(
    "SD3",
    signatures=("joint_blocks.#.context_block.attn.qkv",),
    diffusers=Naming(_SD3_NAMES, swapped=("final_layer.adaLN_modulation.1",)),
    other_names=_text_modulation,
)


_EDGES = {
    **under("time_embedding", "time_embed", _EMBEDDER),
    **under("add_embedding", "label_emb.0", _EMBEDDER),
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
_PROJECTION = re.compile(r"\.(to_[qkv]|to_out)(?:\.0)?$")


def _units(modules: Collection[str]) -> Iterator[tuple[str, str]]:
    """Diffusers' name for each resnet, attention and resampler, and the original one."""
    yield "mid_block.resnets.0", "middle_block.0"
    yield "mid_block.attentions.0", "middle_block.1"
    yield "mid_block.resnets.1", "middle_block.2"
    for theirs, original, number in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        level = place = 0
        while True:
            block, owner = f"{original}.{number}", f"{theirs}_blocks.{level}"
            resampler = next(
                (f"{block}.{end}" for end in ("0.op", "1.conv", "2.conv") if f"{block}.{end}" in modules), ""
            )
            if f"{block}.0.in_layers.2" in modules:
                yield f"{owner}.resnets.{place}", f"{block}.0"
                yield f"{owner}.attentions.{place}", f"{block}.1"
            elif not resampler:
                break
            number, place = number + 1, place + 1
            if resampler:
                yield f"{owner}.{theirs}samplers.0.conv", resampler
                level, place = level + 1, 0


def _diffusers_names(modules: Collection[str]) -> Iterator[Naming]:
    names = dict(_EDGES)
    for theirs, original in _units(modules):
        if ".resnets." in theirs:
            names |= under(theirs, original, _RESNET)
        elif ".attentions." in theirs:
            inside = [module.removeprefix(f"{original}.") for module in modules if module.startswith(f"{original}.")]
            names |= under(theirs, original, {name: name for name in inside})
        else:
            names[theirs] = original
    yield Naming(names)
    yield Naming(under("class_embedding", "label_emb.0", _EMBEDDER))
    # Its first LoRAs belonged to an attention's processor.
    yield Naming({_PROJECTION.sub(r".processor.\1", name): original for name, original in names.items()})


UNET = Family(
    "Stable Diffusion",
    signatures=("input_blocks.#.#.emb_layers.#",),
    other_names=_diffusers_names,
)
