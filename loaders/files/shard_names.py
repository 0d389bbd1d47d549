"""File names that say "part 1 of 2", however they are spelled and whatever a browser has added to them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

_NUMBERED = re.compile(r"(.*)(?<![0-9])([0-9]{1,6})([-_. ]?of[-_. ]?)([0-9]{1,6})(?![0-9])(.*)", re.IGNORECASE)
_MOST_SHARDS = 9999
_MOST_UNPADDED = 99  # "500 of 3000" counts training steps. Writers of that many shards pad their numbers.
_EPOCH = re.compile(r"(?<![a-z])(epoch|ep)[-_. ]?$", re.IGNORECASE)
_WITHOUT_TOTAL = re.compile(r"(.*(?:(?:part|shard|split)[-_. ]?|[-_.](?=000)))([0-9]{1,6})(?![0-9])(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class ShardName:
    stem: str
    number: str
    of: str
    total: str
    tail: str  # The suffix, and any " (1)" before it.

    @classmethod
    def parse(cls, name: str) -> ShardName | None:
        match = _NUMBERED.fullmatch(name)
        if match is None or not int(match[2]) <= int(match[4]) <= _MOST_SHARDS:
            return None
        parsed = cls(*match.groups())
        return None if parsed._counts_training else parsed

    @property
    def _counts_training(self) -> bool:
        if self.number.startswith("0") or self.total.startswith("0"):
            return False
        return int(self.total) > _MOST_UNPADDED or bool(_EPOCH.search(self.stem))

    @property
    def model(self) -> str:
        """The name that all its shards share."""
        return self.stem.rstrip("-_. ") + self.tail

    def _shard(self, folder: Path, number: int) -> Path:
        """Only the same tail will do: a browser adds " (1)" because another model's shard had the name already."""
        width = len(self.number) if self.number.startswith("0") or len(self.number) == len(self.total) else 1
        padded, bare = (
            folder / f"{self.stem}{number:0{digits}}{self.of}{self.total}{self.tail}" for digits in (width, 1)
        )
        return bare if os.path.isfile(bare) and not os.path.isfile(padded) else padded

    def all_shards(self, folder: Path) -> list[Path]:
        """Whether or not they are there. Some writers count from 0, up to the total or to one below it."""
        shards = [self._shard(folder, number) for number in range(int(self.total) + 1)]
        if not os.path.isfile(shards[0]):
            return shards[1:]
        return shards if os.path.isfile(shards[-1]) else shards[:-1]


def neighbouring_parts(path: Path) -> list[Path]:
    """For a name such as "w_part2", which gives no total: those of the parts before and after it that are there."""
    match = _WITHOUT_TOTAL.fullmatch(path.name)
    if match is None:
        return []
    stem, number, tail = match.groups()
    names = (f"{stem}{int(number) + step:0{len(number)}}{tail}" for step in (-1, 1))
    return [path.parent / name for name in names if os.path.isfile(path.parent / name)]


def model_name(name: str) -> str:
    shard = ShardName.parse(name)
    return name if shard is None else shard.model
