"""What the Convert node's widgets ask for, in the converter's terms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import folder_paths

from ..convert.recipe import MIXED_WITH, NOT_FOR_STOCK, Recipe, parse_layer_formats
from ..loaders.options import MIXED
from . import calibrations, folders
from .convert_inputs import LORA_SLOTS, NO_LORA

_PASSED_ON = ("search", "block_size", "for_stock", "dialect", "overwrite", "dry_run")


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

    def calibration(self) -> Path | None:
        name = self.widgets.get("calibration", "")
        return calibrations.find(name) if name.strip() else None

    def loras(self) -> list[tuple[str, float]]:
        slots = [(self.widgets.get(f"lora_{n}", NO_LORA), self.widgets.get(f"strength_{n}", 1.0)) for n in LORA_SLOTS]
        return [(folder_paths.get_full_path_or_raise("loras", name), s) for name, s in slots if name != NO_LORA]

    def _patterns(self, widget: str) -> tuple[str, ...]:
        return tuple(self.widgets.get(widget, "").replace(",", " ").split())

    def recipe(self) -> Recipe:
        rules = [rule for rule in self.widgets.get("layer_formats", "").split(",") if rule.strip()]
        gigabytes, is_mixed = self.widgets.get("target_size_gb"), self.format == MIXED
        return Recipe(
            self.format,
            keep=self._patterns("keep"),
            include=self._patterns("include"),
            target_bytes=round(gigabytes * 1e9) if gigabytes and is_mixed else None,
            stock=self.widgets.get("for_stock", False),
            layer_formats=tuple(parse_layer_formats(rules).items()),
            mixed_with=self.widgets.get("mixed_with", MIXED_WITH[0]),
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

    def ignored_target(self) -> list[tuple[str, str]]:
        """A warning and its remedy, if there is one. It is no error, since saved workflows have such targets."""
        if not self.widgets.get("target_size_gb") or self.format == MIXED:
            return []
        return [(f"The target size is ignored, since {self.format} has only one size.", "Pick mixed, or set it to 0.")]

    def unreadable_by_stock(self) -> list[tuple[str, str]]:
        return [
            (f"ComfyUI's own loader cannot read {format}.", "Load the file with this pack, or pick fp8-tensor.")
            for format in NOT_FOR_STOCK
            if format in self.recipe().asked_formats
        ]
