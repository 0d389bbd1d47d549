"""What `quantloader doctor` stores for later runs: the routes that a user has switched off, and a card's best tiles."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..devices import Card
from ..kernels.tiles import CANDIDATES, Tile
from .verdicts import card_digest, folder, write_whole

VERSION = 1


def _read(path: Path, field: str) -> Any:
    """A file that is damaged, or of another version, counts as absent."""
    with suppress(OSError, ValueError, RecursionError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.get("version") == VERSION:
            return content.get(field)
    return None


def _write(path: Path, field: str, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, json.dumps({"version": VERSION, field: value}, indent=1))


def switched_off() -> frozenset[str]:
    """Route ids. They hold for every card, and outlast updates and `doctor --reset`."""
    routes = _read(folder() / "switched-off.json", "routes")
    return frozenset(map(str, routes)) if isinstance(routes, list) else frozenset()


def store_switched_off(route_ids: Collection[str]) -> None:
    _write(folder() / "switched-off.json", "routes", sorted(route_ids))


def _tiles_path(card: Card) -> Path:
    return folder() / f"tiles-{card_digest(card)}.json"


def tuned_tiles(card: Card) -> dict[str, Tile]:
    """Only sizes that this version would try itself, since a file is no reason to launch a kernel with others."""
    stored = _read(_tiles_path(card), "tiles")
    if not isinstance(stored, dict):
        return {}
    return {name: tile for name, tiles in CANDIDATES.items() for tile in tiles if stored.get(name) == list(tile)}


def store_tuned_tiles(card: Card, winners: Mapping[str, Tile]) -> None:
    _write(_tiles_path(card), "tiles", dict(winners))
