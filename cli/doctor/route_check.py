"""One route on one layer: checked against float64, then timed beside stock ComfyUI's way."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

import torch

from ...ops import devices
from ...ops.formats import PER_TENSOR
from ...ops.scheme import Scheme
from ...ops.select import selector, table
from ...ops.select.bound import Bound, Exact, Plain, dequantizer
from ...ops.select.plans import EXACT, Linear
from ...ops.select.wording import error_text
from ..flags import DTYPES
from ..stock import stock_linear
from .checking import MARGIN_DB, ROUNDING_ONLY_DB, fitting_tokens, seconds_each
from .layer import KnownLayer
from .planning import layer_scheme
from .tasks import PASSED, Outcome, RouteTask


def _kernel(task: RouteTask, scheme: Scheme) -> tuple[Linear, float]:
    """The route with nothing to fall back on, and the accuracy that it must reach."""
    if not task.backend:
        return Plain(selector.linear), ROUNDING_ONLY_DB
    if task.route == EXACT:
        return Exact(dequantizer(task.backend)), ROUNDING_ONLY_DB
    route = next(route for route in table.ROUTES if route.id == task.route)
    # Integer codes lose up to 3 dB more on these long rows, whose peaks stand out further than the table's.
    margin = 2 * MARGIN_DB if route.own_sqnr else MARGIN_DB
    return Bound(route, task.backend), route.sqnr(scheme) - margin


def _stock_call(layer: KnownLayer, x: torch.Tensor) -> tuple[Callable[[], object] | None, str]:
    """Stock's call, run once, or None if it fails. With it, what went wrong.

    It merges a LoRA into the codes beforehand, so this is also its call with one. Where it cannot read the weight's
    scales, it gets the same codes under one scale: the file that its user would take instead.
    """
    weight = layer.weight
    weight = replace(weight, scheme=replace(weight.scheme, block=PER_TENSOR), scale=weight.scale[:1, :1].clone())
    log, warnings = logging.getLogger("comfy_kitchen"), BufferingHandler(capacity=100)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)  # When its GEMM raises, kitchen warns and dequantizes.
    try:
        call = partial(stock_linear(weight, layer.bias), x)
        call()
    except Exception as error:
        devices.synchronize(x.device)  # Raises if the card is lost.
        return None, f"stock's way failed with {error_text(error)}"
    finally:
        log.removeHandler(warnings)
    if warnings.buffer:
        return call, f"stock's way warned: {warnings.buffer[0].getMessage()}"
    return call, ""


def _timing(layer: KnownLayer, linear: Linear, tokens: int) -> tuple[dict[str, Any], str]:
    x = layer.input(tokens)
    calls = {"seconds": partial(layer.plain, linear, x), "lora_seconds": partial(layer.with_lora, linear, x)}
    stock, remark = _stock_call(layer, x)
    times = seconds_each([*calls.values(), stock] if stock else list(calls.values()), x.device)
    found = dict(zip(calls, times, strict=False)) | {"stock_seconds": times[-1] if stock else None}
    return {"tokens": tokens, **found, "lora_way": layer.lora_way}, remark


def check_route(task: RouteTask, device: torch.device, generator: torch.Generator) -> Outcome:
    scheme = layer_scheme(task.format, task.shape, task.activations)
    if task.route == EXACT:
        scheme = replace(scheme, matmul="exact")
    lengths = [fitting_tokens(tokens, task.shape, device) for tokens in task.tokens]
    linear, least_db = _kernel(task, scheme)
    layer = KnownLayer(scheme, device, DTYPES[task.dtype], generator)

    accuracies = []
    for tokens in (1, *lengths):
        x = layer.input(tokens)
        accuracies += [layer.check_plain(linear, x, least_db), layer.check_with_lora(linear, x, least_db)]
    del x
    accuracies.append(layer.check_bare(linear, layer.input(lengths[0]), least_db))

    timings, remarks = zip(*(_timing(layer, linear, tokens) for tokens in lengths), strict=True)
    figures = {"accuracy_db": round(min(accuracies), 1), "least_db": least_db, "timings": timings}
    return Outcome(PASSED, next(filter(None, remarks), ""), figures)
