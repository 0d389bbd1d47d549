"""Whether a file holds all of a transformer's blocks. A part that has lost its name still shows it in its keys.

A shard is cut off at the start or the end of its list of blocks. What is missing between those was pruned,
unless that is most of them.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

from ..checkpoint import PartialNotice
from ..errors import CheckpointError, list_briefly, shortened
from ..stored.layer import StoredFile, StoredLayer

_BLOCK = re.compile(r"((?:.*?\.)??(?:\w*blocks?|\w*layers?|h))\.([0-9]{1,4})(?:\.|$)(.*)")
_OUTER_BLOCK = re.compile(r"(\w*(?:blocks|layers))\.([0-9]{1,4})\.")
_ATTENTION = re.compile(r"attn|attention|linear1", re.IGNORECASE)  # Flux's single blocks fuse both in `linear1`.
_FEED_FORWARD = re.compile(
    r"ffn|mlp|(^|\.)ff[._]|feed_forward|DenseRelu|linear2|fc1|intermediate|up_proj", re.IGNORECASE
)
_TEXT_STREAM = re.compile(r"context|txt|_y\b|add_")  # A last block needs none, since its text goes nowhere.
_AUTOENCODERS = ("vae", "first_stage_model")
_UNET = re.compile(r"(input|output|middle|down|up)_blocks?$")  # Only some of its blocks have attention.
_DEPTH_SETTINGS = ("num_layers", "num_hidden_layers")
GET_WHOLE = "If the model comes in several files, put them in one folder under their own names. Or get a whole copy."

_Blocks = dict[int, set[str]]  # The names of each block's weights.


def _stacks(layers: dict[str, StoredLayer]) -> dict[str, _Blocks]:
    """Each list of blocks that is a transformer's own. An add-on has only attention, and may skip blocks."""
    stacks: dict[str, _Blocks] = {}
    for name, layer in layers.items():
        if (match := _BLOCK.fullmatch(name)) and not layer.model.startswith(_AUTOENCODERS):
            weights = stacks.setdefault(match[1], {}).setdefault(int(match[2]), set())
            if layer.codes is not None and len(layer.codes.shape) >= 2:
                weights.add(match[3])
    return {name: blocks for name, blocks in stacks.items() if _is_transformer(blocks)}


def _is_full(weights: set[str]) -> bool:
    return len(weights) > 1 and all(any(map(kind.search, weights)) for kind in (_ATTENTION, _FEED_FORWARD))


def _is_transformer(blocks: _Blocks) -> bool:
    """A list of unlike modules has gaps where a module has no weights."""
    full = [weights for weights in blocks.values() if _is_full(weights)]
    known = set().union(*full)
    return bool(full) and all(weights <= known for weights in blocks.values())


def _lacks(blocks: _Blocks) -> tuple[int, list[str]] | None:
    """The one block that lacks weights which all the others have, and has none of its own in their place."""
    counts = Counter(weight for weights in blocks.values() for weight in weights)
    in_all_but_one = {weight for weight, count in counts.items() if count == len(blocks) - 1}
    for index, weights in blocks.items():
        missing = sorted(in_all_but_one - weights)
        if index == max(blocks):
            missing = [weight for weight in missing if not _TEXT_STREAM.search(weight)]
        if missing and all(counts[weight] > 1 for weight in weights):
            return index, missing
    return None


def _is_evenly_spaced(blocks: _Blocks) -> bool:
    """An add-on numbers its blocks after those that they join, such as every fourth. No shard is cut that way."""
    steps = {later - earlier for earlier, later in pairwise(sorted(blocks))}
    return len(blocks) > 2 and len(steps) == 1 and min(steps) > 1 and min(blocks) <= min(steps)


def _is_add_on(stack: str, stacks: dict[str, _Blocks]) -> bool:
    """Whether it lies in a module of its own, beside a longer list of blocks that has no gap."""
    return any(
        name.count(".") < stack.count(".") and len(blocks) > len(stacks[stack]) and len(blocks) == max(blocks) + 1
        for name, blocks in stacks.items()
    )


def _names(stack: str, numbers: Iterable[int]) -> str:
    return list_briefly([f"{stack}.{number}" for number in sorted(numbers)])


def _check_stack(stack: str, blocks: _Blocks, source: StoredFile, refuse: bool) -> None:
    absent = set(range(max(blocks))) - blocks.keys()
    lack = None if _UNET.search(stack) else _lacks(blocks)
    if (0 in absent or len(absent) > len(blocks)) and not _is_evenly_spaced(blocks):
        fault, is_cut = f"it has {stack}.{max(blocks)}, but lacks {_names(stack, absent)}", True
    elif lack is not None:
        index, missing = lack
        fault = f"{stack}.{index} lacks {list_briefly(missing)}, unlike the other blocks"
        is_cut = not _is_full(blocks[index]) and index in (min(blocks), max(blocks))
        if not is_cut and len(blocks) <= 2:  # Of two blocks, either may be the unusual one.
            fault = ""
    else:
        fault, is_cut = "", False
    if is_cut and refuse:
        raise CheckpointError(source.files.path, f"It is only a part of a model: {fault}.", GET_WHOLE)
    if fault:
        source.warnings.append(PartialNotice(f"It may be only a part of a model: {fault}.", GET_WHOLE))
    if absent and 0 not in absent:
        message = f"It lacks {_names(stack, absent)}, and is taken for a model that was pruned in depth."
        source.warnings.append(PartialNotice(message, "If it should have all its blocks, get a whole copy."))


def _compare_with_config(source: StoredFile, stacks: dict[str, _Blocks]) -> None:
    if not stacks:
        return
    config, held = source.sidecar.model_config, max(map(len, stacks.values()))
    for setting in _DEPTH_SETTINGS:
        if type(depth := config.get(setting)) is int and depth > held:
            message = f"It may be only a part of a model: it has {held} blocks, and its config.json counts {depth}."
            source.warnings.append(PartialNotice(message, GET_WHOLE))


def check_blocks(source: StoredFile, layers: dict[str, StoredLayer], refuse: bool) -> None:
    stacks = _stacks(layers)
    for stack, blocks in stacks.items():
        _check_stack(shortened(stack), blocks, source, refuse and not _is_add_on(stack, stacks))
    _compare_with_config(source, stacks)


def pruned_blocks(keys: Iterable[str]) -> list[str]:
    """The names of the gaps in a model's own lists of blocks. `keys` have no prefix."""
    numbers = defaultdict(set)
    for match in filter(None, map(_OUTER_BLOCK.match, keys)):
        numbers[match[1]].add(int(match[2]))
    whole = {stack: held for stack, held in numbers.items() if 0 in held}
    return [f"{stack}.{number}" for stack, held in whole.items() for number in range(max(held)) if number not in held]
