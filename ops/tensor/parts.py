"""A quantized weight in any layout, taken apart into its tensors and a text that says all the rest."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

from ..scheme import Scheme
from .kitchen import ensure_registered


def parts_of(weight: QuantizedTensor) -> list[torch.Tensor]:
    """The codes, then each scale."""
    return [weight._qdata, *_scales(weight).values()]


def _scales(weight: QuantizedTensor) -> dict[str, torch.Tensor]:
    values = {field.name: getattr(weight._params, field.name) for field in fields(weight._params)}
    return {name: value for name, value in values.items() if torch.is_tensor(value)}


def form_of(weight: QuantizedTensor) -> str:
    """The text is the same in every process, and does not say which dtype the weight computes in."""
    scales = _scales(weight)
    names = [field.name for field in fields(weight._params) if field.name not in (*scales, "orig_dtype")]
    settings = {name: getattr(weight._params, name) for name in names}
    if "scheme" in settings:
        settings["scheme"] = settings["scheme"].text
    return json.dumps([weight._layout_cls, list(scales), settings])


@lru_cache(maxsize=1024)
def _parsed(form: str) -> tuple[str, list[str], dict[str, Any]]:
    layout, scale_names, given = json.loads(form)
    ensure_registered(layout)
    settings = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    if "scheme" in given:
        settings["scheme"] = Scheme.from_text(given["scheme"])
    return layout, scale_names, settings


def shape_of(form: str) -> tuple[int, ...]:
    return tuple(_parsed(form)[2]["orig_shape"])


def assembled(form: str, parts: Sequence[torch.Tensor], dtype: torch.dtype) -> QuantizedTensor:
    layout, scale_names, settings = _parsed(form)
    scales = dict(zip(scale_names, parts[1:], strict=True))
    return QuantizedTensor(parts[0], layout, get_layout_class(layout).Params(**scales, **settings, orig_dtype=dtype))


def mapped(weight: QuantizedTensor, change: Callable[[torch.Tensor], torch.Tensor]) -> QuantizedTensor:
    """The weight with `change` applied to its codes and to each scale."""
    params = replace(weight._params, **{name: change(scale) for name, scale in _scales(weight).items()})
    return QuantizedTensor(change(weight._qdata), weight._layout_cls, params)


def have_one_form(first: QuantizedTensor, second: QuantizedTensor) -> bool:
    """Whether one's tensors can be copied over the other's."""
    sizes = [[(part.shape, part.dtype) for part in parts_of(weight)] for weight in (first, second)]
    return form_of(first) == form_of(second) and sizes[0] == sizes[1]
