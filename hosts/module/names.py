"""Gives a file the names that a module has, where one uses diffusers' and the other a model's original ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from torch import nn

from ...loaders.checkpoint import Checkpoint
from ...loaders.families.naming import Naming, Translator, modules_of, under
from ...loaders.families.renaming import (
    Match,
    apply_naming,
    diffusers_names,
    find_diffusers_model,
    native_names,
    specs_of,
)

# Diffusers' names for the layers of an attention block, and those that its first models were saved with.
_OLD_ATTENTION = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def file_prefix(keys: Iterable[str], wanted: Collection[str]) -> str:
    """What the file puts before the module's own names, such as "model.diffusion_model."."""
    votes: Counter[str] = Counter({"": 0})
    for key in keys:
        starts = [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in wanted)
    return max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))


def _count_matches(checkpoint: Checkpoint, wanted: Collection[str]) -> int:
    specs = specs_of(checkpoint)
    prefix = file_prefix(specs, wanted)
    return sum(prefix + key in specs for key in wanted)


def _rename_old_attention(checkpoint: Checkpoint, module: nn.Module, wanted: Collection[str]) -> Checkpoint:
    blocks = [name for name, part in module.named_modules() if getattr(part, "_from_deprecated_attn_block", False)]
    if not blocks:
        return checkpoint
    names: dict[str, str | tuple[str, ...]] = {}
    for block in blocks:
        names |= under(block, block, _OLD_ATTENTION)
    return apply_naming(checkpoint, Naming(names), file_prefix(specs_of(checkpoint), wanted))


def _rename_for_diffusers(checkpoint: Checkpoint, match: Match, wanted: Collection[str]) -> Checkpoint:
    modules, keys = modules_of(wanted), specs_of(checkpoint)
    naming = match.model.naming_for(modules)
    if naming.names and find_diffusers_model(keys):
        return checkpoint  # It has diffusers' names already, some of which may also be original ones.
    translator = Translator(naming, to_original=True)
    originals = {original for key in wanted for original in translator.find(key).targets}
    return diffusers_names(checkpoint, Match(match.family, match.model, file_prefix(keys, originals)), modules)


def named_for(checkpoint: Checkpoint, module: nn.Module, wanted: Collection[str]) -> Checkpoint:
    """Whichever naming of the file has most of the module's keys. Fused layers are split or joined, codes untouched."""
    checkpoint = _rename_old_attention(checkpoint, module, wanted)
    matches = _count_matches(checkpoint, wanted)
    match = find_diffusers_model(wanted)
    if match is not None and not match.prefix:
        renamed = _rename_for_diffusers(checkpoint, match, wanted)
        is_same_naming = match.model.naming == Naming()  # Then renaming only leaves out what is not the model's.
        return renamed if is_same_naming or _count_matches(renamed, wanted) > matches else checkpoint
    if matches == len(wanted):
        return checkpoint
    renamed = native_names(checkpoint)
    return renamed if _count_matches(renamed, wanted) > matches else checkpoint
