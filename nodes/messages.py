"""Messages as a node shows them: without the command's flags, and in the browser without the server's folders."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import folder_paths

from ..loaders.errors import CheckpointError, shortened
from .folders import INPUT_FOLDERS, NotListedError

_FOR_THE_COMMAND_LINE = re.compile(r" \((?:--[a-z-]+|`quantloader [^`]*`)\)")
_LONGEST_CAUSE = 1000


def without_flags(text: str) -> str:
    """A message names an option as the node does, and then its flag in brackets."""
    return _FOR_THE_COMMAND_LINE.sub("", text)


@contextmanager
def errors_without_flags() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        error.args = tuple(without_flags(each) if isinstance(each, str) else each for each in error.args)
        raise


def _without_folders(text: str) -> str:
    roots = {root for folder in INPUT_FOLDERS for root in folder_paths.get_folder_paths(folder)}
    roots.add(folder_paths.get_output_directory())
    for root in sorted(roots | set(map(os.path.realpath, roots)), key=len, reverse=True):
        text = text.replace(os.path.join(root, ""), "").replace(root, os.path.basename(root))
    return text


def for_panel(value: Any) -> Any:
    """A copy in which every text is without flags and folders."""
    if isinstance(value, dict):
        return {key: for_panel(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [for_panel(each) for each in value]
    return _without_folders(without_flags(value)) if isinstance(value, str) else value


def error_fields(error: Exception) -> dict[str, str]:
    """The one shape in which the browser gets an error."""
    cause, remedy = str(error), ""
    if isinstance(error, NotListedError):
        cause, remedy = error.cause, error.remedy
    elif isinstance(error, CheckpointError):
        layer = f", layer {shortened(error.layer)}" if error.layer else ""
        cause, remedy = f"{os.path.basename(error.path)}{layer}: {error.cause}", error.remedy
    return {"cause": shortened(for_panel(cause), _LONGEST_CAUSE), "remedy": for_panel(remedy)}
