"""`precise_steps` in native graphs: which calls of the model belong to the first steps of the whole schedule.

A sampler is given only its own part of the schedule. Wan 2.2's second one, which starts halfway, must not count anew.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from ...loaders.options import Options
from ...ops.select import selector
from .. import model_reports

_KEY = "quantloader.precise_steps"
_BISECTIONS = 20


def _place_in_storage(sigmas: torch.Tensor) -> tuple[int, int] | None:
    """KSampler (Advanced), SplitSigmas and `denoise` slice the whole schedule, which the slice's memory still holds."""
    length = sigmas.untyped_storage().nbytes() // sigmas.element_size()
    if length <= len(sigmas) or sigmas.stride() != (1,):
        return None
    whole = sigmas.as_strided((length,), (1,), 0)
    noisy = whole[whole != 0]  # A sampler that leaves no noise writes a zero over its last sigma.
    is_schedule = bool((noisy[:-1] >= noisy[1:]).all()) and bool(whole[-1] == 0)
    return (int(sigmas.storage_offset()), length - 1) if is_schedule else None


def _progress(sigma: float, percent_to_sigma: Callable[[float], float]) -> float:
    """How far along the model's own noise levels `sigma` lies, from 0 to 1."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if percent_to_sigma(middle) > sigma else (low, middle)
    return low


def place_in_schedule(sigmas: torch.Tensor, percent_to_sigma: Callable[[float], float]) -> tuple[int, int]:
    """The number of steps before these sigmas, and the number of steps in the whole schedule."""
    if (place := _place_in_storage(sigmas)) is not None:
        return place
    # A copy, or typed by hand. Take the rest of the schedule to have steps of the same size.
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
