"""What the wrapper's samplers tell the transformer, and what they keep to themselves."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from .checks import require

_STEP_ARGUMENT = "current_step"


def check(transformer: Any) -> None:
    parameters = inspect.signature(type(transformer).forward).parameters
    require(_STEP_ARGUMENT in parameters, "it counts steps in a new way")


def step_of(forward_kwargs: Mapping[str, Any]) -> int:
    """The step of this sampler's own run, from the arguments of a call to the transformer."""
    return int(forward_kwargs.get(_STEP_ARGUMENT, 0))
