"""`precise_steps` in native graphs: which calls of the model belong to the first steps of the whole schedule.

A sampler is given only its own part of the schedule. Wan 2.2's second one, which starts halfway, must not count anew.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from ...loaders.options import Options
from ...ops.select import selector
from .. import model_reports

_KEY = "quantloader.precise_steps"
_LEVELS = 1 << 20


def _progress(sigma: float, percent_to_sigma: Callable[[float], float]) -> float:
    """How far along the model's own noise levels `sigma` lies, from 0 to 1: the inverse of `percent_to_sigma`."""
    return bisect_left(range(_LEVELS), -sigma, key=lambda level: -percent_to_sigma(level / _LEVELS)) / _LEVELS


def place_in_schedule(sigmas: torch.Tensor, percent_to_sigma: Callable[[float], float]) -> tuple[int, int]:
    """The number of steps before these sigmas, and in the whole schedule, if its other steps are of the same size.

    Counting steps, and not comparing noise levels, keeps any scheduler's four steps at full speed by default.
    """
    steps = len(sigmas) - 1
    start, end = (_progress(float(sigma), percent_to_sigma) for sigma in (sigmas[0], sigmas[-1]))
    if end <= start:  # It adds noise.
        return 0, steps
    step_size = (end - start) / steps
    before = round(start / step_size)
    return before, before + steps + round((1 - end) / step_size)


class _Sampling:
    def __init__(self, options: Options) -> None:
        self.options = options

    def __call__(self, executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Any, *args: Any, **kw: Any) -> Any:
        guider = executor.class_obj
        patcher = guider.model_patcher
        before, total = place_in_schedule(sigmas, patcher.get_model_object("model_sampling").percent_to_sigma)
        count = self.options.precise_count(total)
        model_reports.note_precise_steps(patcher.model.diffusion_model, count, total)
        if count > before:
            # A step covers the noise levels down to the next one's. The options are this run's own copy.
            bound = -1.0 if count - before >= len(sigmas) - 1 else float(sigmas[count - before]) * (1 + 1e-4)
            guider.model_options.setdefault("transformer_options", {})[_KEY] = bound
        return executor(noise, latent, sampler, sigmas, *args, **kw)


def _apply_model(executor: Any, x: torch.Tensor, sigma: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    bounds = (each[_KEY] for each in (*args, *kwargs.values()) if isinstance(each, dict) and _KEY in each)
    bound = next(bounds, None)
    with selector.precise_inputs(bound is not None and sigma.max().item() > bound):
        return executor(x, sigma, *args, **kwargs)


def spare_first_steps(patcher: Any, options: Options) -> None:
    """For the patcher of a diffusion model, and all its clones."""
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, _Sampling(options))
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, _apply_model)
