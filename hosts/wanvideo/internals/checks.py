"""The supported version, and the error for one that differs."""

from __future__ import annotations

from typing import Any

SUPPORTED_VERSION = "1.4.7"


class WrapperError(RuntimeError):
    """The wrapper is absent, or is not one that we can work with."""


def require(condition: object, what_changed: str) -> None:
    if not condition:
        raise WrapperError(
            f"This ComfyUI-WanVideoWrapper works differently inside from version {SUPPORTED_VERSION}, the one that "
            f"quantloader supports: {what_changed}. Update quantloader, or install version {SUPPORTED_VERSION} of "
            "the wrapper."
        )


def mentions(function: Any, name: str) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and (name in code.co_names or name in code.co_consts)
