"""What the wrapper's samplers tell the transformer, and what they keep to themselves.

The transformer is told the step of this sampler's own run. It is not told which clone is being sampled, nor where
this run lies in the whole schedule, and the wrapper has no hooks. So we read those from the sampler's own variables.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .model import require

_STEP_ARGUMENT = "current_step"
_MODEL_MODULE = ".wanvideo.modules.model"
_STEP_CACHES = ("enable_teacache", "enable_magcache", "enable_easycache")
_USUAL_SHIFT = 5.0
_NEARLY_PURE_NOISE = 0.95
_CHANGED_IN_PLACE = ("x", "y", "context")


def check_samplers(process: Any) -> None:
    code = process.__code__
    for name in ("patcher", "sample_scheduler", "timesteps"):
        require(name in (*code.co_varnames, *code.co_cellvars), f"its sampler has no variable named {name}")


def check(transformer: Any) -> None:
    parameters = inspect.signature(type(transformer).forward).parameters
    require(_STEP_ARGUMENT in parameters, "it counts steps in a new way")


def step_of(forward_kwargs: Mapping[str, Any]) -> int:
    """The step of this sampler's own run, from the arguments of a call to the transformer."""
    return int(forward_kwargs.get(_STEP_ARGUMENT, 0))


def is_past_halfway(forward_kwargs: Mapping[str, Any]) -> bool:
    """Of this sampler's own run."""
    return bool(forward_kwargs.get("last_step")) or forward_kwargs.get("current_step_percentage", 1) >= 0.5


def _variable(transformer: Any, name: str) -> Any:
    """From the nearest function of the wrapper that is calling us and has one of this name."""
    package = type(transformer).__module__.removesuffix(_MODEL_MODULE)
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        has_it = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        if has_it and frame.f_globals.get("__name__", "").startswith(package):
            return frame.f_locals.get(name)
        frame = frame.f_back
    return None


def patcher_being_sampled(transformer: Any) -> Any:
    """None if the transformer was called by another pack."""
    return _variable(transformer, "patcher")


@dataclass(frozen=True)
class Schedule:
    steps: int
    first_step: int  # Of this sampler's run.
    sigmas: torch.Tensor | None = None  # If they came from another node, and so may be a part of a longer schedule.
    shift: float = _USUAL_SHIFT


def schedule_of(transformer: Any) -> Schedule | None:
    """None if the transformer was called by another pack."""
    scheduler, own = _variable(transformer, "sample_scheduler"), _variable(transformer, "timesteps")
    whole = getattr(scheduler, "all_timesteps", None)
    if whole is None or own is None:  # MultiTalk's fixed steps and SkyReels' sampler always run from the start.
        timesteps = _variable(transformer, "init_timesteps") if own is None else own
        return None if timesteps is None else Schedule(len(timesteps), 0)
    first_step = int((whole.flatten() - own[0].to(whole.device)).abs().argmin())
    sigmas, full_sigmas = _variable(transformer, "sigmas"), getattr(scheduler, "full_sigmas", None)
    if sigmas is None and full_sigmas is not None and full_sigmas[0] < _NEARLY_PURE_NOISE:
        sigmas = full_sigmas  # They went through WanVideo Scheduler.
    return Schedule(len(whole), first_step, sigmas, _variable(transformer, "shift") or _USUAL_SHIFT)


@contextmanager
def without_step_caches(transformer: Any) -> Iterator[None]:
    """TeaCache and its kin would skip a repeated pass, and count it."""
    settings = {name: getattr(transformer, name) for name in _STEP_CACHES if hasattr(transformer, name)}
    vars(transformer).update(dict.fromkeys(settings, False))
    try:
        yield
    finally:
        vars(transformer).update(settings)


def copied_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For a pass that is to be repeated. It changes some of its lists of tensors in place."""

    def copied(value: Any) -> Any:
        return [each.clone() if torch.is_tensor(each) else each for each in value] if isinstance(value, list) else value

    fresh = {name: copied(kwargs[name]) for name in _CHANGED_IN_PLACE if name in kwargs}
    return tuple(map(copied, args)), {**kwargs, **fresh}


def inputs_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """A pass's encoded prompts, and its latents with any pictures that guide them."""

    def tensors(*values: Any) -> list[torch.Tensor]:
        listed = (each for value in values for each in (value if isinstance(value, list) else [value]))
        return list(filter(torch.is_tensor, listed))

    return tensors(kwargs.get("context")), tensors(*args[:1], *map(kwargs.get, ("x", "y", "clip_fea")))


def prediction_in(result: Any) -> torch.Tensor:
    """The noise that a pass predicted, from what it returned."""
    return torch.cat([video.flatten() for video in result[0]])
