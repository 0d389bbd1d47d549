"""The converter's messages, as a node shows them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .browser_text import without_folders

_FOR_THE_COMMAND_LINE = re.compile(r" \((?:--[a-z-]+|`quantloader [^`]*`)\)")


def without_flags(text: str) -> str:
    """A message names an option as the node does, and then its flag in brackets."""
    return _FOR_THE_COMMAND_LINE.sub("", text)


@contextmanager
def worded_for_nodes() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        error.args = tuple(without_flags(each) if isinstance(each, str) else each for each in error.args)
        raise


def for_panel(value: Any) -> Any:
    """Every text in it, without flags and folders."""
    if isinstance(value, dict):
        return {key: for_panel(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [for_panel(each) for each in value]
    return without_folders(without_flags(value)) if isinstance(value, str) else value
