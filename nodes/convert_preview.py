"""What the Convert node can say of its widgets before it runs. No weight is read."""

from collections.abc import Mapping
from typing import Any

from ..loaders.options import Options
from . import calibrations
from .convert_inputs import FORMAT_NOTES, LORA_SLOTS, MOST_GIGABYTES
from .convert_request import ConvertRequest
from .wording import for_panel

_LORAS = tuple(f"lora_{slot}" for slot in LORA_SLOTS)
_TEXTS = ("model_name", "format", "output_name", "calibration", "keep", "include", "layer_formats", *_LORAS)


def _check_types(widgets: Mapping[str, Any]) -> None:
    if not all(isinstance(value, str) for name, value in widgets.items() if name in _TEXTS):
        raise ValueError(f"These must be text: {', '.join(_TEXTS)}.")
    gigabytes = widgets.get("target_size_gb", 0)
    if not (isinstance(gigabytes, int | float) and 0 <= gigabytes <= MOST_GIGABYTES):
        raise ValueError(f"target_size_gb must be a number from 0 to {MOST_GIGABYTES:.0f}.")


def _describe_patterns(request: ConvertRequest, answer: dict[str, Any]) -> None:
    from ..convert.patterns import pattern_matches
    from ..loaders.open import open_checkpoint

    recipe = request.recipe()
    if not (recipe.keep or recipe.include or recipe.layer_formats):
        return
    checkpoint = open_checkpoint(
        request.source(), Options(dialect=request.widgets.get("dialect", "auto")), rename=True, stream=True
    )
    for match in pattern_matches(checkpoint, recipe):
        if match.layers:
            answer["patterns"].append(str(match))
        else:
            answer["warnings"].append((f"{match}.", "The Inspect node lists the names."))
        answer["warnings"] += [(notice.message, notice.remedy) for notice in match.notices()]


def convert_preview(widgets: Mapping[str, Any]) -> dict[str, Any]:
    """`widgets` lacks those that are set through a link."""
    _check_types(widgets)
    if not (widgets.get("model_name") and widgets.get("format") in FORMAT_NOTES):
        return {}
    request = ConvertRequest(widgets)
    note = f"{request.format}: {FORMAT_NOTES[request.format]}"
    answer: dict[str, Any] = {"note": note, "patterns": [], "warnings": []}
    try:
        answer["warnings"] += request.ignored_target() + request.unreadable_by_stock()
        if "output_name" in widgets:
            path, answer["file"] = request.destination()
            answer["exists"] = path.exists()
        _describe_patterns(request, answer)
        request.loras()
        if calibration := request.calibration():
            answer["calibration"] = calibrations.summary(calibration)
    except (ValueError, OSError) as error:
        answer["error"] = str(error)
    return dict(for_panel(answer))
