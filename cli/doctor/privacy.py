"""Takes folders, and the names of the user and the machine, out of an error that is going into a bug report."""

from __future__ import annotations

import getpass
import os
import platform
import re
from contextlib import suppress

from ...loaders.errors import shortened

_LONGEST = 300
_PATH_START = r"""(?:\b[A-Za-z]:[\\/](?!/)|file:/|\\\\(?=[\w?.])|(?<![\w/\\.])(?:~|\.\.?)[\\/]
                  |(?:(?<![\w/\\.])|(?<=-[IL]))/(?=[^\s/]))"""
# Folder names may hold spaces, so a path reaches to the line's last separator, or to a quote that closes it.
_PATH = re.compile(
    rf"""(?<=['"]){_PATH_START}.*?(?=['"](?![\w ]*[\\/])|$)|{_PATH_START}(?:.*[\\/])?[^\s'",:;)]*""", re.VERBOSE
)
_LIBRARY_FILE = re.compile(r"[\w.+-]+\.(?:py|pyd|dll|so[.\d]*|lib|exe|h|c|cpp|cu|cuh|ptx)")


def _names() -> list[str]:
    """The longest first, so that none is left in part."""
    names = [os.path.basename(os.path.expanduser("~")), platform.node()]
    with suppress(Exception):  # A container's user may have no name.
        names.append(getpass.getuser())
    return sorted(filter(None, names), key=len, reverse=True)


def _without_folders(path: re.Match[str]) -> str:
    last = re.split(r"[\\/]", path[0])[-1]
    return f"<folder>/{last}" if _LIBRARY_FILE.fullmatch(last) else "<path>"


def without_private_text(text: str) -> str:
    """One line. Of a path it keeps only the name of a library's or a program's file."""
    text = " ".join(text.split())
    for name in _names():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return shortened(_PATH.sub(_without_folders, text), _LONGEST)
