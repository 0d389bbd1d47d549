"""The tile size behind a grid of scales. Edge tiles are short, so division does not give it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch

from ...ops.decode import code_table
from ...ops.formats import CODE_MAX
from ..checkpoint import Notice
from ..files.config import DEEPSEEK
from ..files.header import ASK_AUTHOR, E8M0, Entry
from ..stored.layer import Lazy, StoredFile, StoredLayer, suffix
from ..stored.specs import code_type
from .tile_edges import CodeSample, Tile

_NARROWEST = 8  # A narrower tile that nothing declares is more likely a scale of the wrong shape.
_MOST_SAMPLES = 4
_LARGEST_SAMPLE = 1 << 20
_MOST_SIZES = 16
_WIDEST_RANGE = 512  # Of the sizes that are tried along one axis.
# Log odds, before the codes are looked at. Oblong tiles and multiples of 16 are unusual. An odd square has 0.
_POWER_OF_TWO, _DIVISOR, _UNUSUAL, _ODD_OBLONG = 16.0, 12.0, 6.0, -10.0
_TRUST_IF_COARSE = 0.4
_PROOF = 4.0  # How far one size must then be ahead of all others.
_OWN_FOLDER = "Put the model in a folder of its own with its config.json, or use another version of it."


@dataclass(frozen=True)
class Scaled:
    """A layer of 8-bit codes with its scales, and the tile size that it declares."""

    layer: StoredLayer
    codes: Entry
    scale: Entry
    declared: Tile | None = None

    @property
    def grid(self) -> tuple[int, ...]:
        shape = self.scale.shape
        return shape[::2] if len(shape) == 4 and shape[1::2] == (1, 1) else shape  # ModelOpt keeps the tiles' axes.

    @property
    def scale_values(self) -> Lazy:
        scale = self.scale
        exponents = scale.type_name == E8M0 or (scale.dtype == torch.uint8 and suffix(scale) == "weight_scale_inv")
        return self.layer.powers_of_two(scale) if exponents else self.layer.floats(scale)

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


def _sample(item: Scaled) -> CodeSample:
    (rows, columns), codes = item.codes.shape, code_type(item.layer, item.codes)
    sampled = min(rows, max(1, _LARGEST_SAMPLE // columns))
    stored = item.layer.source.files.sample(item.codes, sampled * columns).view(sampled, columns)
    magnitudes = code_table(codes, stored.device)[stored.int()].abs_() / CODE_MAX[codes]
    is_coarse = bool((item.scale_values().frexp().mantissa == 0.5).all())
    return CodeSample(magnitudes, is_coarse, is_cut=sampled < rows)


def _samples(items: list[Scaled], tiles: list[Tile]) -> list[CodeSample]:
    """Of a few layers, first those that these sizes cut in the most ways."""
    by_shape = {item.codes.shape: item for item in items}
    cuts = {shape: len({item.effective(tile) for tile in tiles}) for shape, item in by_shape.items()}
    ranked = sorted(items, key=lambda item: (-cuts[item.codes.shape], item.codes.nbytes))
    return [_sample(item) for item in ranked[:_MOST_SAMPLES]]


def _allowed(samples: list[CodeSample], tiles: list[Tile]) -> list[Tile]:
    return [tile for tile in tiles if all(sample.allows(tile) for sample in samples)]


def _sizes(items: list[Scaled], axis: int) -> range:
    """Every size along an axis that reproduces all these grids."""
    lengths = {(item.codes.shape[axis], item.grid[axis]) for item in items}
    least = max(-(-length // count) for length, count in lengths)
    limits = [(length - 1) // (count - 1) for length, count in lengths if count > 1]
    return range(least, min([*limits, least + _WIDEST_RANGE]) + 1) if limits else range(least, least + 1)


def _prior_odds(items: list[Scaled], usual: list[Tile]) -> dict[Tile, float]:
    """The usual sizes, then each other that is square or differs from the likeliest along one axis."""
    odds = {tile: _DIVISOR if tile[0] in (1, tile[1]) else _UNUSUAL for tile in usual}
    if usual and not any(size & (size - 1) for size in usual[0]):
        odds[usual[0]] = _POWER_OF_TWO
    heights, widths = _sizes(items, 0), _sizes(items, 1)
    for size in {*heights, *widths}:
        for tile in ((size, size), (1, size)):
            odds.setdefault(tile, 0.0 if size % 16 else _UNUSUAL)
    for rows, columns in usual[:1]:
        for tile in (*((size, columns) for size in heights), *((rows, size) for size in widths)):
            odds.setdefault(tile, _ODD_OBLONG)
    shapes = list({(item.codes.shape, item.grid): item for item in items}.values())
    distinct: dict[tuple[Tile, ...], Tile] = {}  # Sizes beyond a weight's own all cut it alike.
    for tile in sorted(odds, key=lambda tile: -odds[tile]):
        if tile[1] >= _NARROWEST and all(item.fits(tile) for item in shapes):
            distinct.setdefault(tuple(item.effective(tile) for item in shapes), tile)
    return {tile: odds[tile] for tile in distinct.values()}


def _prove(items: list[Scaled], odds: dict[Tile, float]) -> Tile:
    """The one size that the codes bear out, among those that reproduce every grid of these layers."""
    if len(odds) > 1:  # Equal scales give the same values in any tiles.
        items = [item for item in items if item.scale_values().unique().numel() > 1]
    if not items:
        return next(iter(odds))
    samples, first = _samples(items, list(odds)), items[0]
    allowed = _allowed(samples, list(odds))
    scores = {tile: odds[tile] for tile in allowed or odds}
    if len(scores) > 1:
        # Coarse scales hide their tiles best, and a wrong one is off by a factor of 2, so custom counts for less.
        trust = _TRUST_IF_COARSE if allowed and all(sample.is_coarse for sample in samples) else 1.0
        scores = {tile: trust * odds[tile] + sum(sample.log_likelihood(tile) for sample in samples) for tile in scores}
    best, *others = sorted(scores, key=lambda tile: -scores[tile])
    # Some oblong or ragged tile fits nearly any grid, a damaged one too.
    is_oblong = best[0] not in (1, best[1]) and best[0] < first.codes.shape[0] and best[1] < first.codes.shape[1]
    is_ragged = any(n % size for item in items for n, size in zip(item.codes.shape, item.effective(best), strict=True))
    if (is_oblong or is_ragged) and any(sample.contradicts(best) for sample in samples):
        raise first.layer.wrong_shape(first.scale, first.codes.shape, _OWN_FOLDER)
    is_unsupported = odds[best] <= 0 and (is_oblong or not allowed)
    if is_unsupported or (others and scores[best] - scores[others[0]] < _PROOF):
        sizes = _text([best, *others])
        cause = f"Its tile size is not declared, and is ambiguous: its scales and codes would fit {sizes}."
        raise first.layer.error(cause, _OWN_FOLDER)
    return best


def _shared_guesses(items: list[Scaled]) -> list[Tile]:
    """Sizes that reproduce every grid: powers of two first, and square ones first among those."""
    proposed = [tile for tile, _ in Counter(tile for item in items for tile in item.guesses()).most_common(_MOST_SIZES)]
    proposed.sort(key=lambda tile: (any(size & (size - 1) for size in tile), tile[0] != tile[1]))
    return [tile for tile in proposed if all(item.fits(tile) for item in items)]


def _guess(items: list[Scaled], source: StoredFile) -> dict[StoredLayer, Tile]:
    for item in items:
        if len(item.grid) != 2 or not all(item.grid):
            raise item.layer.wrong_shape(item.scale, item.codes.shape, _OWN_FOLDER)
    # A config that may be another model's only suggests sizes, after ours, for the sample to test.
    nearby = source.sidecar.nearby.tiles[:_MOST_SIZES] if source.sidecar.nearby else []
    suggested = [tile for tile, _ in nearby if all(item.fits(tile) for item in items)]
    groups = [items]
    if not _prior_odds(items, _shared_guesses(items) + suggested):  # The layers differ in their tile size.
        alike: dict[tuple[Tile, ...], list[Scaled]] = {}
        for item in items:
            alike.setdefault(tuple(item.guesses()), []).append(item)
        groups = list(alike.values())
    found = {}
    for group in groups:
        odds = _prior_odds(group, _shared_guesses(group) + suggested)
        if not odds:
            raise group[0].layer.wrong_shape(group[0].scale, group[0].codes.shape, _OWN_FOLDER)
        found.update(dict.fromkeys((item.layer for item in group), _prove(group, odds)))
    sizes = _text(list(found.values()))
    source.evidence.append(f"Where no tile size is declared, the scale grids and a sample of codes show {sizes}.")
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


def _is_contradicted(items: list[Scaled], declared: Tile) -> bool:
    """Whether the codes rule out a declared size and allow a usual one."""
    tiles = list(dict.fromkeys([declared, *_shared_guesses(items)]))
    allowed = _allowed(_samples(items, tiles), tiles) if len(tiles) > 1 else []
    return bool(allowed) and declared not in allowed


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
        cuts = {item.effective(tile): tile for tile in tiles}
        found[item.layer] = _prove([item], dict.fromkeys(cuts.values(), _DIVISOR)) if len(cuts) > 1 else tiles[0]
    tile, *others = set(found.values())
    if not (others or config.in_header) and _is_contradicted(items, tile):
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
