"""Tables between a model's original names and another library's. One table serves both directions."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_DEEPEST_NAME = 24  # Dotted parts. It bounds the work on a key that is made of dots.

Rows = Mapping[str, str | tuple[str, ...]]
Shape = tuple[int, ...]
Config = Mapping[str, Any]


def under(theirs: str, original: str, names: Rows) -> dict[str, str | tuple[str, ...]]:
    """Rows of a `Naming` for a module, and for those of its contents whose names differ too."""
    rows: dict[str, str | tuple[str, ...]] = {theirs: original}
    for key, value in names.items():
        parts = tuple(f"{original}.{part}" for part in _as_parts(value))
        rows[f"{theirs}.{key}"] = parts[0] if len(parts) == 1 else parts
    return rows


def inside(theirs: str, original: str, names: Rows) -> dict[str, str | tuple[str, ...]]:
    """Like `under`, for a module whose contents do not all go to `original`."""
    return {key: value for key, value in under(theirs, original, names).items() if key != theirs}


def fused(pattern: str, original: str, parts: str = "qkv") -> dict[str, str]:
    """Rows for the parts of a fused layer: `fused("to_{}", "qkv")`."""
    return {pattern.format(part): original for part in parts}


def _as_parts(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


EMBEDDER = {"linear_1": "0", "linear_2": "2"}  # Diffusers' two-layer MLP, as an `nn.Sequential`.


def feed_forward(first: str | tuple[str, ...], second: str) -> Rows:
    """The inside of diffusers' `FeedForward`."""
    return {"net.0.proj": first, "net.2": second}


@dataclass(frozen=True)
class Naming:
    """Another library's names for a model.

    A row maps a module, with all that is in it, or one key to its original name. The longest match wins, `#` stands
    for a block's number, and a name that matches no row is the same in both. Where several names map to one, or one to
    a tuple, they are the parts of a fused layer in row order.
    """

    names: Rows = field(default_factory=dict)
    swapped: tuple[str, ...] = ()  # Original names whose two halves of rows it has the other way round.
    # By original name, for a layer that is this many square blocks: the original place of each of their blocks.
    shuffled: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    shapes: Mapping[str, tuple[Shape, Shape]] = field(default_factory=dict)  # By original key: theirs, the original.


@dataclass(frozen=True)
class Link:
    """The rows of `sources`, one after the other, are those of `targets`."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    swapped: bool = False
    order: tuple[int, ...] = ()  # The source's square blocks of rows, in the target's order.
    shape: Shape | None = None  # What the target is reshaped to.


class Translator:
    """One direction of a `Naming`."""

    def __init__(self, naming: Naming, *, to_original: bool) -> None:
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, value in naming.names.items():
            groups[_as_parts(value)].append(name)
        self._links: dict[str, Link] = {}
        for originals, theirs in groups.items():
            swapped = originals[0] in naming.swapped
            their_shape, original_shape = naming.shapes.get(originals[0], (None, None))
            order = naming.shuffled.get(originals[0], ())
            if to_original:
                inverse = tuple(order.index(place) for place in range(len(order)))
                link = Link(tuple(theirs), originals, swapped, inverse, original_shape)
            else:
                link = Link(originals, tuple(theirs), swapped, order, their_shape)
            self._links.update(dict.fromkeys(link.sources, link))

    def find(self, name: str) -> Link:
        """The link that this key or module is a source of, with the block's number and the name's end filled in."""
        for start in reversed(_starts(name)):
            link, number, rest = self._links.get(start), "", name[len(start) :]
            if link is None and (found := NUMBER.search(start)):
                link, number = self._links.get(NUMBER.sub("#", start, count=1)), found[0]
            if link is None:
                continue
            moves_rows = link.swapped or link.order or len(link.sources) + len(link.targets) > 2
            if moves_rows and rest not in ("", ".weight", ".bias"):
                continue
            sources = tuple(each.replace("#", number) + rest for each in link.sources)
            targets = tuple(each.replace("#", number) + rest for each in link.targets)
            return replace(link, sources=sources, targets=targets)
        return Link((name,), (name,))


def _starts(name: str) -> list[str]:
    """For "a.b.c": "a", "a.b" and "a.b.c"."""
    parts = name.split(".", _DEEPEST_NAME)
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def modules_of(keys: Iterable[str]) -> set[str]:
    """The keys, and each module that holds one at any depth."""
    return {start for key in keys for start in _starts(key)}


@dataclass(frozen=True, eq=False)
class DiffusersModel:
    """One of diffusers' model classes, and how it differs from the same model in ComfyUI.

    A signature lists modules or keys that only this model has together. The first tells a file's prefix. Any other may
    start with `*` to stand for the end of a name, or with `!` for one that must be absent.
    """

    name: str
    signature: tuple[str, ...]  # In diffusers' names.
    # A function gets the model's modules, in either naming, for a table that depends on its depth.
    naming: Naming | Callable[[Collection[str]], Naming] = field(default_factory=Naming)
    single_file: bool = True  # Whether the class has `from_single_file`.
    original_signature: tuple[str, ...] = ()  # If the table cannot translate `signature`.
    header_mark: str = ""  # A word in the header's config, where the original keys are another model's too.
    spellings: tuple[tuple[str, str], ...] = ()  # For `re.sub`: other spellings of the original names, to the table's.
    dropped: str = "(?!)"  # Matches keys that the other side computes, ignores or keeps in another model.
    folder: str = ""  # The pipeline's folder with more of ComfyUI's model. The table has its keys under this name.
    needs: tuple[str, ...] = ()  # Original modules that ComfyUI cannot do without, and that this class lacks.
    # What ComfyUI reads from the file and diffusers from config.json, to which "pipeline" adds the pipeline's class.
    # The first also gets the original modules.
    constants: Callable[[Collection[str], Config], Mapping[str, torch.Tensor]] | None = None
    header: Callable[[Config], Config] | None = None

    def naming_for(self, modules: Collection[str]) -> Naming:
        return self.naming if isinstance(self.naming, Naming) else self.naming(modules)

    def respell(self, name: str) -> str:
        for pattern, replacement in self.spellings:
            name = re.sub(pattern, replacement, name)
        return name

    def find_prefix(self, modules: Collection[str], *, original: bool) -> str | None:
        """What these modules have before the model's names, or None if they are not of this model in that naming."""
        first, *others = self._original_signature() if original else self.signature
        prefixes = [module.removesuffix(first) for module in modules if module.endswith(first)]
        for prefix in sorted(prefixes, key=len):
            if prefix[-1:] in ("", ".") and all(_holds(entry, prefix, modules) for entry in others):
                return prefix
        return None

    def _original_signature(self) -> tuple[str, ...]:
        if self.original_signature:
            return self.original_signature
        translator = Translator(self.naming_for(()), to_original=True)
        return tuple(translator.find(entry).targets[0] for entry in self.signature)


def _holds(entry: str, prefix: str, modules: Collection[str]) -> bool:
    if entry.startswith("!"):
        return prefix + entry[1:] not in modules
    if entry.startswith("*"):
        return any(module.startswith(prefix) and module.endswith(entry[1:]) for module in modules)
    return prefix + entry in modules
