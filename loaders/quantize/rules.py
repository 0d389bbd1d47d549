"""Which layers to quantize, judged by name and shape alone so that a header is enough.

Most transformers keep the bulk of their weights in numbered blocks, and their input, output and timestep layers
outside them. These are the rules for any model; a family's file adds its own.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from ..families import DIFFUSION_PREFIX, PREFIXES, family_of
from ..families.family import Family, Shapes
from ..families.renaming import original_names

_NARROWEST = 16  # Narrower layers are gates and routers, which weigh nothing.
_LARGE = 1 << 21  # Weights. A smaller layer saves under 2 MB in FP8.


class Role(Enum):
    BULK = auto()  # It takes the asked format.
    SENSITIVE = auto()  # Modulation and the like. It gets unquantized activations, and 8 bits only if it is large.
    EDGE = auto()  # A linear layer outside the blocks. Only a pattern or a target size quantizes it.


@cache
def parts_pattern(*words: str) -> re.Pattern[str]:
    """Matches a name in which any of these is a whole dotted part."""
    return re.compile(rf"(?:^|\.)(?:{'|'.join(words) or '(?!)'})(?:\.|$)", re.IGNORECASE)


_IN_BLOCK = parts_pattern(r"(?:\w*blocks?|\w*layers?|h)\.(\d+)")
_INNER_NUMBER = re.compile(r"(?<!\w)\d+\.")
_AUTOENCODER = parts_pattern(r"\w*vae", "first_stage_model", "vocoder")
_EMBEDDING = parts_pattern(r"\w*emb(?:ed\w*|s)?(?:_\w+)?", "shared", "wte", "wpe", r"relative_\w*bias\w*")
_NEVER = parts_pattern("router", r"\w*lora\w*", r"\w*norm\w*$")  # A norm's own weight may have two axes too.
_MODULATION = parts_pattern(r"\w*norm\w*", r"ln(?:_\w+|\d*)", r"\w*modulation\w*", r"(?:\w+_)?mod", r"\w*ada_?ln\w*")
_LOOSE_INPUT = parts_pattern(
    r"\w+_in", r"(?:input|condition|context|cond_seq|text)_(?:proj\w*|linear)", "first", "patchify_proj"
)
_LOOSE_OUTPUT = parts_pattern("proj_out", "lm_head", "classifier", "pooler", "output", "out")
_SUBLAYER = re.compile(r"(?:^|\.)(?:\w*(?:attn|attention|mlp|ffn|feed_?forward)\d*|ff|block_?\d+)\.", re.IGNORECASE)


class BlockPosition(NamedTuple):
    stack: str  # "double_blocks."
    depth: int
    kind: str  # "img_attn.qkv"


def block_place(name: str) -> BlockPosition:
    """Where a layer sits. One that is in no block is the only one of its kind."""
    if found := _IN_BLOCK.search(name):
        return BlockPosition(name[: found.start(1)], int(found[1]), _INNER_NUMBER.sub("", name[found.end() :]))
    return BlockPosition("", 0, name)


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A user's pattern is any piece of a layer's name or key, with `*` and `?` as wildcards."""
    return any(fnmatchcase(f"{name}.weight", f"*{pattern}*") for pattern in patterns)


def model_prefix(keys: Collection[str], names: Collection[str]) -> str:
    """What a file puts before the model's own names, such as these."""
    return max(PREFIXES, key=lambda prefix: sum(prefix + name in keys for name in names))


def is_in_block(name: str) -> bool:
    return bool(_IN_BLOCK.search(name))


def is_large(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) >= _LARGE


def _is_loose_edge(name: str, *rules: re.Pattern[str]) -> bool:
    """In `attn.out` or `mlp.fc_in`, the input or output is a sublayer's, not the model's."""
    sublayer = _SUBLAYER.search(name)
    return any(rule.search(name[: sublayer.start()] if sublayer else name) for rule in rules)


def is_model_input(name: str) -> bool:
    return _is_loose_edge(name, _LOOSE_INPUT) or bool(_EMBEDDING.search(name))


def main_model(names: Collection[str]) -> list[str]:
    """The layers of an all-in-one checkpoint's diffusion model, or else all but a VAE's."""
    diffusion = [name for name in names if name.startswith(DIFFUSION_PREFIX)]
    return diffusion or [name for name in names if not _AUTOENCODER.search(name)]


def main_family(names: Collection[str]) -> Family:
    return family_of(main_model(names))


def _role(name: str, family: Family, has_blocks: bool) -> Role | None:
    if parts_pattern(*family.kept).search(name) or _NEVER.search(name):
        return None
    if has_blocks:
        is_inner = is_in_block(name) or bool(parts_pattern(*family.stacks).search(name))
    else:
        is_inner = not (_is_loose_edge(name, _LOOSE_INPUT, _LOOSE_OUTPUT) or _MODULATION.search(name))
    if is_inner and parts_pattern(*family.sensitive).search(name):
        return Role.SENSITIVE
    if _EMBEDDING.search(name):  # It may be a table, which no loader expects in every format.
        return None
    if not is_inner:
        return Role.EDGE
    return Role.SENSITIVE if _MODULATION.search(name) else Role.BULK


def layer_roles(shapes: Shapes, other_keys: Collection[str]) -> dict[str, Role]:
    """A layer that has no role stays as it is, unless the user includes it."""
    if any(key.startswith(("decoder.conv_in.", "decoder.conv1.")) for key in other_keys):  # A VAE by itself.
        return {}
    names = main_model(shapes)
    originals = original_names([*shapes, *other_keys])  # A layer has the same role under diffusers' name.
    family, has_blocks = family_of(originals[name] for name in names), any(map(is_in_block, names))
    roles = {}
    for name in names:
        role = _role(originals[name], family, has_blocks)
        if role is not None and min(shapes[name]) >= _NARROWEST:
            roles[name] = role
    return roles


def chosen_layers(shapes: Shapes, other_keys: Collection[str]) -> set[str]:
    """The layers that take the asked format."""
    return {name for name, role in layer_roles(shapes, other_keys).items() if role is Role.BULK}
