"""What the first-use checks found, kept on disk so that a seed gives the same picture tomorrow.

Each combination of card, driver and libraries has a JSON file. While a check runs, a marker file names its route and
the process holds a lock. A marker whose lock is free therefore belongs to a process that died. A store that cannot be
read counts as empty, and one that cannot be written lasts as long as the process.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock  # Torch's own dependency.

from ... import __version__
from ..devices import Card

VERSION = 1
SIZE_CLASSES = 3
STATES = ("passed", "wrong", "raised", "crashed")

_PATIENCE = 60.0  # Seconds to wait for another process's check.
_PATTERNS = ("routes-*.json", "routes-*.running", "routes-*.new", "tiles-*.json")


@dataclass(frozen=True)
class Verdict:
    state: str
    detail: str = ""
    speedups: tuple[float, ...] = ()  # Over the exact route, for each size class.


def folder() -> Path:
    if chosen := os.environ.get("QUANTLOADER_CACHE"):
        return Path(chosen)
    home = Path(os.path.expanduser("~"))
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or home / "AppData" / "Local") / "quantloader"
    if sys.platform == "darwin":
        return home / "Library" / "Caches" / "quantloader"
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache") / "quantloader"


def reset() -> int:
    """Deletes the verdicts and tiles of every card and nothing else, and counts the files."""
    paths = [path for pattern in _PATTERNS for path in folder().glob(pattern)]
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def _parsed(entry: object) -> Verdict | None:
    match entry:
        case {"state": str(state), "detail": str(detail), "speedups": list(speedups)} if state in STATES:
            are_numbers = all(isinstance(value, float) and math.isfinite(value) for value in speedups)
            if are_numbers and len(speedups) in (0, SIZE_CLASSES):
                return Verdict(state, detail, tuple(speedups))
    return None


def write_whole(path: Path, text: str) -> None:
    """Whole or not at all, and on the disk before a kernel can hang the machine."""
    draft = path.with_suffix(f".{os.getpid()}.new")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


def _write(path: Path, text: str) -> None:
    with suppress(OSError):
        write_whole(path, text)


def _identity(card: Card) -> dict[str, object]:
    return {"quantloader": __version__, **asdict(card)}


def card_digest(card: Card) -> str:
    return hashlib.sha256(json.dumps([VERSION, _identity(card)]).encode()).hexdigest()[:16]


class Store:
    """One card's verdicts. Its caller keeps other threads out."""

    def __init__(self, card: Card) -> None:
        self._identity = _identity(card)
        self.path = folder() / f"routes-{card_digest(card)}.json"
        self._marker = self.path.with_suffix(".running")
        self._verdicts = self._read()
        self._patience = _PATIENCE
        self._is_locked = self._is_exiting = False
        if self._read_marker():
            with self.exclusive(wait=False):
                pass

    def get(self, key: str) -> Verdict | None:
        return self._verdicts.get(key)

    def faults(self) -> dict[str, Verdict]:
        return {key: verdict for key, verdict in self._verdicts.items() if verdict.state != "passed"}

    def put(self, key: str, verdict: Verdict) -> None:
        self._verdicts[key] = verdict
        # Added to the file as it is now, so that a reset in the meantime holds.
        verdicts = {name: asdict(each) for name, each in (self._read() | {key: verdict}).items()}
        _write(self.path, json.dumps({"version": VERSION, "card": self._identity, "verdicts": verdicts}, indent=1))

    def _read(self) -> dict[str, Verdict]:
        with suppress(OSError, ValueError, RecursionError):
            match json.loads(self.path.read_bytes()):
                case {"version": version, "verdicts": dict(entries)} if version == VERSION:
                    return {key: verdict for key, entry in entries.items() if (verdict := _parsed(entry))}
        return {}

    def _read_marker(self) -> str:
        with suppress(OSError, ValueError, RecursionError):
            match json.loads(self._marker.read_bytes()):
                case {"version": version, "route": str(route)} if version == VERSION:
                    return route
        return ""

    @contextmanager
    def exclusive(self, wait: bool = True) -> Iterator[None]:
        """Keeps other processes' checks out, which would spoil a timing, and takes in what they have found."""
        with ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path.with_suffix(".lock"), timeout=self._patience * wait))
                self._is_locked = True
            except (OSError, NotImplementedError):  # A timeout is an OSError; some file systems have no locks.
                if wait:
                    self._patience = 0  # A process that hangs must not hold up every one of our checks.
            try:
                self._verdicts = self._read() | self._verdicts
                if self._is_locked and (route := self._read_marker()):
                    self.put(route, Verdict("crashed", "the process ended during its check"))
                    self._clear_marker()
                yield
            finally:
                self._is_locked = False

    @contextmanager
    def marked(self, route: str) -> Iterator[None]:
        """Inside `exclusive`: if the process dies in this block, `route` is switched off for the next one."""
        if not self._is_locked or self._is_exiting:
            yield
            return
        # Ctrl-C reaches ComfyUI's main thread, which exits without unwinding the worker that runs the check.
        atexit.register(self._on_exit)
        try:
            _write(self._marker, json.dumps({"version": VERSION, "route": route}))
            yield
        finally:
            self._clear_marker()
            atexit.unregister(self._on_exit)

    def _on_exit(self) -> None:
        self._is_exiting = True
        self._clear_marker()

    def _clear_marker(self) -> None:
        with suppress(OSError):
            self._marker.unlink()
