"""The tile size behind a grid of FP8 scales. Edge tiles are short, so division does not give it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ...ops.formats import CODE_MAX, FP8_DTYPES
from ..checkpoint import Notice
from ..errors import list_briefly
from ..files.config import DEEPSEEK
from ..files.header import ASK_AUTHOR, Entry
from ..stored.layer import StoredFile, StoredLayer, suffix
from ..stored.specs import fp8_codes

Tile = tuple[int, int]

_NARROWEST = 8  # A narrower tile that nothing declares is more likely a scale of the wrong shape.
_MOST_SAMPLES = 8
_LARGEST_SAMPLE = 1 << 22
_MOST_SIZES = 16
_UNUSUAL_SIZES = range(16, 513, 16)
_ADD_CONFIG = "If the output is noise, put the model in a folder of its own with its config.json."
_OWN_FOLDER = "Put the model in a folder of its own with its config.json, or use another version of it."


@dataclass(frozen=True)
class Scaled:
    layer: StoredLayer
    codes: Entry
    scale: Entry
    declared: Tile | None = None

    @property
    def grid(self) -> tuple[int, ...]:
        shape = self.scale.shape
        return shape[::2] if len(shape) == 4 and shape[1::2] == (1, 1) else shape  # ModelOpt keeps the tiles' axes.

    def fits(self, tile: Tile) -> bool:
        return self.grid == tuple(-(-length // size) for length, size in zip(self.codes.shape, tile, strict=True))

    def effective(self, tile: Tile) -> Tile:
        return min(tile[0], self.codes.shape[0]), min(tile[1], self.codes.shape[1])

    def guesses(self) -> list[Tile]:
        """Powers of two first, then sizes that divide the weight evenly."""
        if len(self.grid) != 2 or not all(self.grid):
            return []
        least = [-(-length // count) for length, count in zip(self.codes.shape, self.grid, strict=True)]
        powers = [1 << (size - 1).bit_length() for size in least]
        even = [size for size, length in zip(least, self.codes.shape, strict=True) if length % size == 0]
        tiles = [(max(powers),) * 2, (powers[0], powers[1]), (max(even, default=1),) * 2]
        if len(even) == 2:
            tiles.append((even[0], even[1]))
        return [tile for tile in dict.fromkeys(tiles) if tile[1] >= _NARROWEST and self.fits(tile)]


def _text(tiles: list[Tile]) -> str:
    return " or ".join(f"{rows}x{columns}" for rows, columns in list(dict.fromkeys(tiles))[:4])


def _top_codes(item: Scaled, tile: Tile) -> tuple[bool, bool]:
    """Whether every tile holds a top code, as after scaling by its largest value, and whether there are enough to."""
    codes = fp8_codes(item.layer, item.codes)
    values = item.layer.source.files.sample(item.codes, _LARGEST_SAMPLE).view(FP8_DTYPES[codes]).float().abs_()
    peaks = F.max_pool2d(values.view(1, *item.codes.shape), item.effective(tile), ceil_mode=True)
    top = CODE_MAX[codes]
    return bool(torch.all((peaks == top) | (peaks == 0))), bool((values == top).sum() >= peaks.count_nonzero())


def _samples(items: list[Scaled]) -> list[Scaled]:
    return [item for item in items if item.codes.nbytes <= _LARGEST_SAMPLE][:_MOST_SAMPLES]


def _allows(items: list[Scaled], tile: Tile) -> bool:
    return all(_top_codes(item, tile)[0] for item in _samples(items))


def _borne_out(items: list[Scaled], tiles: list[Tile]) -> list[Tile]:
    """Those of these sizes that a sample allows, or all if it allows none, as with scales rounded to powers of two."""
    differing = [item for item in items if len({item.effective(tile) for tile in tiles}) > 1]
    return [tile for tile in tiles if _allows(differing, tile)] or tiles


def _check_guess(items: list[Scaled], tile: Tile, source: StoredFile) -> None:
    """Some oblong or ragged tile fits nearly any grid, a damaged one too."""
    oblong = tile[0] not in (1, tile[1])
    ragged = [
        item for item in items if any(n % size for n, size in zip(item.codes.shape, item.effective(tile), strict=True))
    ]
    for item in _samples(items if oblong else ragged):
        in_every_tile, enough = _top_codes(item, tile)
        if enough and not in_every_tile:
            if oblong:
                raise item.layer.wrong_shape(item.scale, item.codes.shape, _OWN_FOLDER)
            name = list_briefly([item.layer.name])
            message = f"The tile size of {name} is taken as {_text([tile])}, but a sample disagrees."
            source.warnings.append(Notice(message, _ADD_CONFIG))
            return


def _choose(items: list[Scaled], tiles: list[Tile], source: StoredFile) -> Tile:
    """One of the sizes that reproduce every grid of these layers."""
    likeliest, tiles = tiles[0], _borne_out(items, tiles)
    if tiles[0] != likeliest and tiles[0][1] % _NARROWEST:  # So odd a size needs more than a sample behind it.
        tiles = [*tiles, likeliest]
    if open_names := [item.layer.name for item in items if len({item.effective(tile) for tile in tiles}) > 1]:
        names = list_briefly(open_names)
        message = f"The tile size of {names} is ambiguous: {_text(tiles)} would fit, and the first is used."
        source.warnings.append(Notice(message, _ADD_CONFIG))
    return tiles[0]


def _shared_guesses(items: list[Scaled]) -> list[Tile]:
    """Sizes that reproduce every grid: powers of two first, and square ones first among those."""
    proposed = [tile for tile, _ in Counter(tile for item in items for tile in item.guesses()).most_common(_MOST_SIZES)]
    proposed.sort(key=lambda tile: (any(size & (size - 1) for size in tile), tile[0] != tile[1]))
    return [tile for tile in proposed if all(item.fits(tile) for item in items)]


def _likely_sizes(items: list[Scaled], usual: list[Tile]) -> list[Tile]:
    """The usual sizes, unless a sample rules them all out and allows another multiple of 16."""
    others = [tile for size in _UNUSUAL_SIZES for tile in ((size, size), (1, size)) if tile not in usual]
    others = [tile for tile in others if all(item.fits(tile) for item in items)]
    if not others or any(_allows(items, tile) for tile in usual):
        return usual
    return [tile for tile in others if _allows(items, tile)] or usual


def _guess(items: list[Scaled], source: StoredFile) -> dict[StoredLayer, Tile]:
    guesses = {item.layer: item.guesses() for item in items}
    # A config that may be another model's only suggests sizes, after ours, for the sample to test.
    nearby = source.sidecar.nearby.tiles[:_MOST_SIZES] if source.sidecar.nearby else []
    suggested = [tile for tile, _ in nearby if all(item.fits(tile) for item in items)]
    if shared := _likely_sizes(items, _shared_guesses(items) + suggested):
        tile = _choose(items, shared, source)
        _check_guess(items, tile, source)
        source.evidence.append(f"{_text([tile])} tiles reproduce every scale grid whose tile size is not declared.")
        return dict.fromkeys(guesses, tile)

    alike: dict[tuple[Tile, ...], list[Scaled]] = {}
    for item in items:
        if not guesses[item.layer]:
            raise item.layer.wrong_shape(item.scale, item.codes.shape, _OWN_FOLDER)
        alike.setdefault(tuple(guesses[item.layer]), []).append(item)
    found, confirmed = {}, True
    for tiles, members in alike.items():
        tile = _choose(members, _likely_sizes(members, list(tiles)), source)
        _check_guess(members, tile, source)
        found.update(dict.fromkeys((item.layer for item in members), tile))
        confirmed = confirmed and bool(_samples(members)) and _allows(members, tile)
    message = f"No tile size is declared, and the layers differ ({_text(list(found.values()))})"
    if confirmed:
        source.evidence.append(f"{message}. A sample bears out each one.")
    else:
        source.warnings.append(Notice(f"{message}, so each one is a guess.", _ADD_CONFIG))
    return found


def _targets(targets: list[str], name: str) -> bool:
    """Whether a config group is for this layer. Patterns are matched as plain text, since they come from a file."""
    for target in targets:
        plain = target.removeprefix("re:").replace("\\.", ".").strip("^$()")
        if target == name or (target != plain and any(_in_order(option, name) for option in plain.split("|"))):
            return True
    return False


def _in_order(pattern: str, name: str) -> bool:
    position = 0
    for piece in pattern.split(".*"):
        position = name.find(piece, position)
        if position < 0:
            return False
    return True


def _from_config(items: list[Scaled], source: StoredFile) -> dict[StoredLayer, Tile]:
    config = source.sidecar.needed() if items else None
    if config is not None and config.has_damaged_tiles:
        cause = f"A tile size in {config.place} is not a pair of whole numbers."
        raise items[0].layer.error(cause, ASK_AUTHOR)
    if config is None or not config.tiles:
        return {}
    # Only DeepSeek's kind of config goes with weight_scale_inv.
    items = [item for item in items if (suffix(item.scale) != "weight_scale") == (config.producer == DEEPSEEK)]
    if not items:
        return {}
    options = {item.layer: [(t, names) for t, names in config.tiles[:_MOST_SIZES] if item.fits(t)] for item in items}
    misfits = [item for item in items if not options[item.layer]]
    # One misfit among layers that fit is damage, unless another size explains them all.
    if misfits and (2 * len(misfits) > len(items) or _shared_guesses(items)):
        source.warnings.append(Notice(f"The tile size in {config.place} does not fit these scales, and is not used."))
        return {}
    declared = _text([tile for tile, _ in config.tiles])
    if misfits:
        item = misfits[0]
        cause = (
            f"Its scale grid {list(item.grid)} does not fit {declared} tiles on a weight of {list(item.codes.shape)}."
        )
        raise item.layer.error(cause, f"Check that {config.place} belongs to this model.")
    found = {}
    for item in items:
        fitting = options[item.layer]
        tiles = list(dict.fromkeys(tile for tile, _ in fitting))
        if len(tiles) > 1:
            named = [tile for tile, targets in fitting if _targets(targets, item.layer.name)]
            tiles = named[:1] or [tile for tile, targets in fitting if "Linear" in targets] or tiles
        found[item.layer] = _choose([item], tiles, source)
    tile, *others = set(found.values())
    if not (others or config.in_header) and tile not in _borne_out(items, [tile, *_shared_guesses(items)]):
        source.warnings.append(Notice(f"A sample contradicts the tile size in {config.place}, which is not used."))
        return {}
    source.evidence.append(f"The tile size, {declared}, is declared in {config.place}.")
    return found


def find_tiles(items: list[Scaled], source: StoredFile) -> dict[StoredLayer, Tile]:
    found: dict[StoredLayer, Tile] = {}
    for item in items:
        if item.declared:
            tiles = [tile for tile in (item.declared, (1, item.declared[1])) if item.fits(tile)]
            if not tiles:
                raise item.layer.wrong_shape(item.scale, item.codes.shape)
            found[item.layer] = tiles[0]
    undeclared = [item for item in items if not item.declared and item.layer.declared_by != "comfy_quant"]
    found |= _from_config([item for item in undeclared if suffix(item.scale) != "scale_weight"], source)
    by_producer: dict[tuple[str, int], list[Scaled]] = {}  # One producer's tile size says nothing about another's.
    for item in items:
        if item.layer not in found:
            by_producer.setdefault((suffix(item.scale), len(item.scale.shape)), []).append(item)
    for rest in by_producer.values():
        found |= _guess(rest, source)
    return found
