"""The depths of published models. A first shard that has lost its name has whole blocks, and only too few of them."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from ..checkpoint import Checkpoint, PartialNotice
from .blocks import GET_WHOLE


@dataclass(frozen=True)
class PublishedDepth:
    """A family's list of blocks. The patterns cover the original names and diffusers'."""

    family: str
    blocks: str
    layer: str  # One that each block has. Its rows are the model's width, however its columns are packed.
    fewest: dict[int, int]  # The blocks of the shallowest published model, by width.
    beside: str = ""  # Where families share a layer's name: the start of another key in this one's blocks.
    followed_by: str = ""  # A second list of blocks, which is at least as long in every published model.


_DOUBLE, _SINGLE = "double_blocks|transformer_blocks", "single_blocks|single_transformer_blocks"
DEPTHS = (
    PublishedDepth("Wan", "blocks", r"ffn\.(net\.)?2", {1536: 30, 3072: 30, 5120: 40}),
    # Distilled and second-generation models are much shallower than the first, at the same width.
    PublishedDepth(
        "Flux, Chroma or HunyuanVideo",
        _DOUBLE,
        r"img_attn\.proj|attn\.to_out\.0",
        {3072: 5, 4096: 8, 6144: 8},
        beside=r"img_mlp\.2|ff_context\.(net\.2|linear_out)",
        followed_by=_SINGLE,
    ),
    PublishedDepth("Qwen-Image", "transformer_blocks", r"attn\.to_out\.0", {3072: 60, 4096: 32}, beside=r"img_mlp\.\D"),
    PublishedDepth("Stable Diffusion 3", "joint_blocks", r"x_block\.mlp\.fc2", {1536: 24, 2432: 38}),
    PublishedDepth(
        "Stable Diffusion 3", "transformer_blocks", r"ff\.net\.2", {1536: 24, 2432: 38}, beside="norm1_context"
    ),
    PublishedDepth("LTX", "transformer_blocks", r"ff\.net\.2", {2048: 28, 4096: 28}, beside=r"attn2\.(q_norm|norm_q)"),
    PublishedDepth("Z-Image or Lumina", "layers", r"feed_forward\.(w2|linear_2)", {2304: 26, 3840: 30}),
    PublishedDepth("Cosmos", "blocks", r"mlp\.layer2", {2048: 28, 5120: 36}),
    PublishedDepth("Krea 2", "blocks|transformer_blocks", r"mlp\.down|ff\.down", {6144: 28}),
    PublishedDepth("MiniMax H3", "blocks|transformer_blocks", r"mlp\.fc2|ff\.net\.2", {5376: 50}),
    PublishedDepth("T5", r"encoder\.block|blocks", r"layer\.1\.DenseReluDense\.wo|ffn\.fc2", {4096: 24}),
    # Some are published for ComfyUI without their last layers, which no diffusion model uses.
    PublishedDepth("language model", "layers", r"mlp\.down_proj", {2560: 32, 3584: 28, 3840: 48, 4096: 28, 5120: 30}),
)

_ADD_ON = re.compile(r"controlnet|control_")  # It copies a few of its model's blocks.
_BLOCK = re.compile(r"(.*?)\.([0-9]{1,4})\.(.+)")


def _is_named(stack: str, pattern: str) -> bool:
    return bool(re.search(rf"(^|\.)({pattern})$", stack))


def _shortfall(row: PublishedDepth, name: str, stacks: dict[str, dict[int, dict[str, tuple[int, ...]]]]) -> str:
    blocks = stacks[name]
    first = blocks[min(blocks)]
    widths = [shape[0] for key, shape in first.items() if shape and re.fullmatch(rf"({row.layer})\.weight", key)]
    if not widths or widths[0] not in row.fewest or not any(re.match(row.beside, key) for key in first):
        return ""
    fewest, published = row.fewest[widths[0]], f"a published {row.family} of its width"
    if len(blocks) < fewest:
        return f"it has {len(blocks)} of {name}, and {published} has at least {fewest}"
    if row.followed_by:
        following = sum(len(stacks[other]) for other in stacks if _is_named(other, row.followed_by))
        if following < len(blocks):
            return f"it has {following} single blocks after {len(blocks)} double ones, and {published} has more"
    return ""


def check_depth(checkpoint: Checkpoint) -> None:
    """Warns if a family's published width comes with fewer blocks than any published model has."""
    shapes = {key: spec.shape for key, spec in checkpoint.tensors.items()}
    shapes |= {f"{name}.weight": spec.scheme.shape for name, spec in checkpoint.layers.items()}
    shapes |= {f"{name}.weight": spec.shape for name, spec in checkpoint.kitchen_layers.items()}
    if any(map(_ADD_ON.search, shapes)):
        return
    stacks: dict[str, dict[int, dict[str, tuple[int, ...]]]] = defaultdict(lambda: defaultdict(dict))
    for key, shape in shapes.items():
        if match := _BLOCK.fullmatch(key):
            stacks[match[1]][int(match[2])][match[3]] = shape
    for row in DEPTHS:
        # A shorter list of such blocks is an add-on's, or a refiner's.
        names = [name for name in stacks if _is_named(name, row.blocks)]
        if names and (fault := _shortfall(row, max(names, key=lambda name: len(stacks[name])), stacks)):
            checkpoint.warnings.append(PartialNotice(f"It may be only a part of a model: {fault}.", GET_WHOLE))
            return
