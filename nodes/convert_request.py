"""What the Convert node's widgets ask for in the converter's terms, and what its panel says of that before a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import folder_paths

from ..convert.recipe import NOT_FOR_STOCK, Recipe, parse_layer_formats
from ..loaders.files.stamps import FileStamp
from ..loaders.options import Options
from ..loaders.quantize_formats import DEFAULT_MIX, EXPANDED, FORMAT_NOTES
from . import calibrate, folders
from .messages import error_fields, for_panel
from .widgets import format_advice

NO_LORA = "none"
LORA_SLOTS = (1, 2, 3)
MOST_GIGABYTES = 10000.0

_PASSED_ON = ("search", "block_size", "for_stock", "for_diffusers", "dialect", "overwrite", "dry_run")
_LORAS = tuple(f"lora_{slot}" for slot in LORA_SLOTS)
_TEXTS = ("model_name", "format", "output_name", "calibration", "keep", "include", "layer_formats", *_LORAS)


def runs_text(count: object) -> str:
    return "1 run" if count == 1 else f"{count} runs"


class ConvertRequest:
    """Each part is worked out when it is asked for, and raises ValueError or OSError if its widgets are wrong."""

    def __init__(self, widgets: Mapping[str, Any]) -> None:
        self.widgets = widgets
        self.format: str = widgets["format"]

    def source(self) -> str:
        return folders.find_model(self.widgets["model_name"])[0]

    def destination(self) -> tuple[Path, str]:
        """Its path, and the name that loaders will list."""
        model_name = self.widgets["model_name"]
        name = self.widgets.get("output_name", "").strip() or f"{folders.short_name(model_name)}_{self.format}"
        return folders.new_model(name, folders.find_model(model_name)[1])

    def destination_stamp(self) -> str:
        """By which the panel tells that the file is no longer the one that a run reported on."""
        return str(hash(FileStamp.at(self.destination()[0])))

    def calibration(self) -> Path | None:
        name = self.widgets.get("calibration", "")
        return calibrate.find(name) if name.strip() else None

    def loras(self) -> list[tuple[str, float]]:
        slots = [(self.widgets.get(f"lora_{n}", NO_LORA), self.widgets.get(f"strength_{n}", 1.0)) for n in LORA_SLOTS]
        return [(folder_paths.get_full_path_or_raise("loras", name), s) for name, s in slots if name != NO_LORA]

    def _patterns(self, widget: str) -> tuple[str, ...]:
        return tuple(self.widgets.get(widget, "").replace(",", " ").split())

    def recipe(self) -> Recipe:
        rules = [rule for rule in self.widgets.get("layer_formats", "").split(",") if rule.strip()]
        gigabytes = self.widgets.get("target_size_gb")
        return Recipe(
            self.format,
            keep=self._patterns("keep"),
            include=self._patterns("include"),
            target_bytes=round(gigabytes * 1e9) if gigabytes else None,
            stock=self.widgets.get("for_stock", False),
            diffusers=self.widgets.get("for_diffusers", False),
            layer_formats=tuple(parse_layer_formats(rules).items()),
            mixed_with=self.widgets.get("mixed_with", DEFAULT_MIX),
        )

    def options(self) -> dict[str, Any]:
        """For `convert`."""
        recipe = self.recipe()
        return {name: self.widgets[name] for name in _PASSED_ON if name in self.widgets} | {
            "loras": self.loras(),
            "calibration": self.calibration(),
            "target_size": recipe.target_bytes,
            "keep": recipe.keep,
            "include": recipe.include,
            "layer_formats": dict(recipe.layer_formats),
            "mixed_with": recipe.mixed_with,
        }

    def calibrated_runs(self) -> int:
        """Those that the file at the destination is tuned to. 0 for a dry run, which replaces nothing."""
        from ..convert.record import calibrated_runs

        return 0 if self.widgets.get("dry_run") else calibrated_runs(self.destination()[0])

    @property
    def may_tune(self) -> bool:
        return bool(self.widgets.get("calibration", "").strip()) and self.format != EXPANDED


def _check_types(widgets: Mapping[str, Any]) -> None:
    if not all(isinstance(value, str) for name, value in widgets.items() if name in _TEXTS):
        raise ValueError(f"These must be text: {', '.join(_TEXTS)}.")
    gigabytes = widgets.get("target_size_gb", 0)
    if not (isinstance(gigabytes, int | float) and 0 <= gigabytes <= MOST_GIGABYTES):
        raise ValueError(f"target_size_gb must be a number from 0 to {MOST_GIGABYTES:.0f}.")


def _read_source(request: ConvertRequest, answer: dict[str, Any]) -> None:
    """Raises for a file that cannot be read, and says what each pattern matches."""
    from ..convert.patterns import pattern_matches
    from ..loaders.open import open_checkpoint

    recipe = request.recipe()
    checkpoint = open_checkpoint(
        request.source(), Options(dialect=request.widgets.get("dialect", "auto")), rename=True, stream=True
    )
    if not (recipe.keep or recipe.include or recipe.layer_formats):
        return
    for match in pattern_matches(checkpoint, recipe):
        if match.layers:
            answer["patterns"].append(str(match))
        else:
            answer["warnings"].append((f"{match}.", "The Inspect node lists the names."))
        answer["warnings"] += [(notice.message, notice.remedy) for notice in match.notices()]


def convert_preview(widgets: Mapping[str, Any]) -> dict[str, Any]:
    """No weight is read. `widgets` lacks those that are set through a link."""
    _check_types(widgets)
    if not (widgets.get("model_name") and widgets.get("format") in FORMAT_NOTES):
        return {}
    request = ConvertRequest(widgets)
    note = f"{request.format}: {FORMAT_NOTES[request.format]}"
    answer: dict[str, Any] = {"note": note, "advice": format_advice(), "patterns": [], "warnings": []}
    try:
        for format in NOT_FOR_STOCK:
            if format in request.recipe().asked_formats:
                remedy = "Load the file with this pack, or pick fp8-tensor."
                answer["warnings"].append((f"ComfyUI's own loader cannot read {format}.", remedy))
        if "output_name" in widgets:
            path, answer["file"] = request.destination()
            answer["exists"], answer["stamp"] = path.exists(), request.destination_stamp()
            is_plain = request.format == EXPANDED or ("calibration" in widgets and not request.may_tune)
            answer["discarded_runs"] = request.calibrated_runs() if is_plain else 0
        _read_source(request, answer)
        request.loras()
        if calibration := request.calibration():
            answer["calibration"] = calibrate.summary(calibration)
    except (ValueError, OSError) as error:
        answer["error"] = error_fields(error)
    return dict(for_panel(answer))
