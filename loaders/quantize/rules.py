"""Which layers to quantize, judged by name and shape alone so that a header is enough.

Wan, Flux and Qwen-Image, like most transformers, keep the bulk of their weights in numbered blocks, and their input,
output and timestep layers outside them. So the rule is: linear layers in a block, except those named as sensitive.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

Shapes = Mapping[str, tuple[int, int]]  # Of each 2-D weight, by layer name.

DIFFUSION_PREFIX = "model.diffusion_model."
PREFIXES = ("", DIFFUSION_PREFIX, "diffusion_model.", "model.model.", "model.", "transformer.", "net.")
_NARROWEST = 16  # Narrower layers are gates and routers, which weigh nothing.


def _parts(*words: str) -> re.Pattern[str]:
    """Matches a name in which any of these is a whole dotted part."""
    return re.compile(rf"(?:^|\.)(?:{'|'.join(words)})(?:\.|$)", re.IGNORECASE)


_IN_BLOCK = _parts(r"(?:\w*blocks?|\w*layers?|h)\.(\d+)")
_INNER_NUMBER = re.compile(r"(?<!\w)\d+\.")
_AUTOENCODER = _parts(r"\w*vae", "first_stage_model", "vocoder")
_EMBEDDING = _parts(r"\w*emb(?:ed\w*|s)?(?:_\w+)?", "shared", "wte", "wpe", r"relative_\w*bias\w*")
_SENSITIVE = _parts(
    *(r"\w*norm\w*", r"ln(?:_\w+|\d*)", r"\w*modulation\w*", r"(?:\w+_)?mod", r"\w*ada_?ln\w*", "router"),
    r"\w*lora\w*",
)
_INPUTS = (r"\w+_in", r"(?:input|condition|context|cond_seq|text)_(?:proj\w*|linear)", "first", "patchify_proj")
_FAMILY_EDGES = {
    "Wan": (r"time_projection", "head", "before_proj", "after_proj", "face_encoder", "motion_encoder"),
    "Flux": ("txt_in", "final_layer", "distilled_guidance_layer"),
    "Qwen-Image": ("time_text_embed", "norm_out"),
}
_EDGE = _parts(*(word for words in _FAMILY_EDGES.values() for word in words))
_LOOSE_INPUT = _parts(*_INPUTS)
_LOOSE_OUTPUT = _parts("proj_out", "lm_head", "classifier", "pooler", "output", "out")
_SUBLAYER = re.compile(r"(?:^|\.)(?:\w*(?:attn|attention|mlp|ffn|feed_?forward)\d*|ff|block_?\d+)\.", re.IGNORECASE)

_QKV = _parts("qkv", "qkv_proj", "to_qkv", "w_?qkv")
_HALVES = _parts("gate_up", "gate_up_proj", "w12", "w13", r"(?:\w+_)?kv", "kv_proj")
_FLUX_SINGLE = re.compile(r"single_blocks\.\d+\.linear1$")
_OUTPUT_PROJECTIONS = ("o_proj", "proj", "out", "out_proj", "to_out.0", "o")


class Place(NamedTuple):
    stack: str  # "double_blocks."
    depth: int
    kind: str  # "img_attn.qkv"


def block_place(name: str) -> Place:
    """Where a layer sits. One that is in no block is the only one of its kind."""
    if found := _IN_BLOCK.search(name):
        return Place(name[: found.start(1)], int(found[1]), _INNER_NUMBER.sub("", name[found.end() :]))
    return Place("", 0, name)


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A user's pattern is any piece of a layer's name or key, with `*` and `?` as wildcards."""
    return any(fnmatchcase(f"{name}.weight", f"*{pattern}*") for pattern in patterns)


def model_prefix(keys: Collection[str], names: Collection[str]) -> str:
    """What a file puts before the model's own names, such as these."""
    return max(PREFIXES, key=lambda prefix: sum(prefix + name in keys for name in names))


def _is_loose_edge(name: str, *rules: re.Pattern[str]) -> bool:
    """In `attn.out` or `mlp.fc_in`, the input or output is a sublayer's, not the model's."""
    sublayer = _SUBLAYER.search(name)
    return any(rule.search(name[: sublayer.start()] if sublayer else name) for rule in rules)


def chosen_layers(shapes: Shapes, other_keys: Collection[str]) -> set[str]:
    """The layers that the built-in rules quantize."""
    if any(key.startswith(("decoder.conv_in.", "decoder.conv1.")) for key in other_keys):  # A VAE by itself.
        return set()
    names = [name for name in shapes if name.startswith(DIFFUSION_PREFIX)]
    names = names or [name for name in shapes if not _AUTOENCODER.search(name)]
    in_blocks = [name for name in names if _IN_BLOCK.search(name)]
    names = in_blocks or [name for name in names if not _is_loose_edge(name, _LOOSE_INPUT, _LOOSE_OUTPUT)]
    return {
        name
        for name in names
        if min(shapes[name]) >= _NARROWEST and not any(rule.search(name) for rule in (_EMBEDDING, _SENSITIVE, _EDGE))
    }


def is_in_block(name: str) -> bool:
    return bool(_IN_BLOCK.search(name))


def is_model_input(name: str) -> bool:
    return _is_loose_edge(name, _LOOSE_INPUT) or bool(_EMBEDDING.search(name))


def fused_parts(name: str, shapes: Shapes) -> tuple[int, ...]:
    """The rows in each part of a fused projection. Other layers have one part."""
    rows, columns = shapes[name]
    owner, _, last = name.rpartition(".")
    if _FLUX_SINGLE.search(name) and rows > 3 * columns:
        return columns, columns, columns, rows - 3 * columns
    if _HALVES.fullmatch(last) and rows % 2 == 0:
        return rows // 2, rows // 2
    if _QKV.fullmatch(last):
        # With grouped-query attention, k and v are narrower than q, whose width the output projection gives.
        outputs = (shapes[key][1] for part in _OUTPUT_PROJECTIONS if (key := f"{owner}.{part}") in shapes)
        for query in (*outputs, *([rows // 3] if rows % 3 == 0 else []), columns):
            if query < rows and (rows - query) % 2 == 0:
                return query, (rows - query) // 2, (rows - query) // 2
    return (rows,)
