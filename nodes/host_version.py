"""Whether this ComfyUI can run the pack. Any ComfyUI has to be able to import this, so it uses none of its APIs."""

from __future__ import annotations

import logging
import re
from importlib import metadata
from importlib.util import find_spec
from typing import Any

OLDEST_COMFYUI = "0.29.0"
OLDEST_KITCHEN = "0.2.22"  # The one that the oldest ComfyUI pins.

_UPDATE = "Update ComfyUI, then restart it."
_REQUIREMENTS = (
    "Install ComfyUI's own requirements.txt again (in the portable build, run update\\update_comfyui.bat), "
    "then restart ComfyUI."
)


def _is_older(version: str, oldest: str) -> bool:
    found, needed = ([int(number) for number in re.findall(r"\d+", text)[:3]] for text in (version, oldest))
    return [*found, 0, 0][:3] < needed


def host_problem() -> str | None:
    """What the user has to update, if anything."""
    needs = f"quantloader needs ComfyUI {OLDEST_COMFYUI} or newer"
    try:
        from comfyui_version import __version__ as version
    except ImportError:
        return f"{needs}, and this one is older. {_UPDATE}"
    if _is_older(version, OLDEST_COMFYUI):
        return f"{needs}, and this is {version}. {_UPDATE}"

    needs += f" with comfy-kitchen {OLDEST_KITCHEN} or newer"
    if find_spec("comfy_kitchen") is None:
        return f"{needs}, and comfy-kitchen is not installed. {_REQUIREMENTS}"
    try:
        version = metadata.version("comfy-kitchen")
    except metadata.PackageNotFoundError:  # A source checkout on the path.
        return None
    return f"{needs}, and comfy-kitchen is {version}. {_REQUIREMENTS}" if _is_older(version, OLDEST_KITCHEN) else None


def update_notice() -> dict[str, type] | None:
    """On an unfit ComfyUI, one node of the oldest API in place of ours. The browser shows its description."""
    problem = host_problem()
    if problem is None:
        return None
    logging.error(problem)

    class NeedsUpdate:
        CATEGORY = "quantloader"
        DESCRIPTION = problem
        FUNCTION = "explain"
        OUTPUT_NODE = True
        RETURN_TYPES = ()

        @classmethod
        def INPUT_TYPES(cls) -> dict[str, Any]:
            return {"required": {}}

        def explain(self) -> None:
            raise RuntimeError(problem)

    return {"QuantLoaderNeedsUpdate": NeedsUpdate}
