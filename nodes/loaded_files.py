"""Notices that a loaded file has been replaced, for a loader whose file name comes through a link.

ComfyUI asks for a node's fingerprint before it has computed any link, so that node cannot tell which file is its own.
"""

from collections.abc import Iterable


class LoadedFiles:
    def __init__(self) -> None:
        self._fingerprints: dict[str, str] = {}
        self._replacements = 0

    def add(self, paths: Iterable[str]) -> None:
        from ..loaders.files.shards import fingerprint

        for path in paths:
            self._fingerprints.setdefault(path, fingerprint(path))

    def times_replaced(self) -> int:
        from ..loaders.files.shards import fingerprint

        now = {path: fingerprint(path) for path in self._fingerprints}
        if now != self._fingerprints:
            self._fingerprints = now
            self._replacements += 1
        return self._replacements


loaded_files = LoadedFiles()
