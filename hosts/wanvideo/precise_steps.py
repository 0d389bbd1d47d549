"""`precise_steps` in wrapper graphs, counted from the start of the whole schedule and not of one sampler's run."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from ...loaders.checkpoint import Notice
from ...loaders.options import Options
from ...ops.select import selector
from .. import model_reports
from ..comfyui.precise_steps import place_in_schedule
from .internals.sampler import Schedule, schedule_of, step_of
from .passes import Pass

_UNKNOWN_SCHEDULE = Notice(
    "This sampler does not show its schedule, so precise_steps has no effect.",
    "Use WanVideo Sampler, or set precise_steps to 1 or 0.",
)


def _place(schedule: Schedule) -> tuple[int, int]:
    """The number of steps before this run, and the number in all."""
    if schedule.sigmas is None:
        return schedule.first_step, schedule.steps

    def sigma_at(progress: float) -> float:
        noise = 1 - progress
        return schedule.shift * noise / (1 + (schedule.shift - 1) * noise)

    before, total = place_in_schedule(schedule.sigmas, sigma_at)
    return before + schedule.first_step, total


def sparing_first_steps(current: Pass, options: Options) -> AbstractContextManager[None]:
    if not options.precise_steps:
        return nullcontext()
    schedule = schedule_of(current.transformer)
    if schedule is None:
        if options.precise_steps < 1:
            model_reports.warn(current.transformer, _UNKNOWN_SCHEDULE, once=True)
        return selector.precise_inputs(options.precise_steps == 1)
    before, total = _place(schedule)
    count = options.precise_count(total)
    model_reports.note_precise_steps(current.transformer, count, total)
    return selector.precise_inputs(before + step_of(current.kwargs) < count)
