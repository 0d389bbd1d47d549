"""From one checkpoint to another: the `quantize` option's transformation, streamed to a file."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..loaders.errors import CheckpointError, list_briefly, printable
from ..loaders.files.shards import MODEL_SUFFIXES, read_headers
from ..loaders.opening import FOR_CONVERTING, open_checkpoint
from ..loaders.options import Options
from ..loaders.quantize.layer import LayerStatistics
from ..loaders.quantize.plan import quantizing_device
from ..loaders.quantize.rules import matches
from ..loaders.quantize.values import layer_values, shapes_of
from ..loaders.report import size_text
from ..loaders.spec import Notice, Reading
from ..loaders.state_dict import Progress
from .atomic import refuse_existing
from .calibration_file import statistics_for
from .loras import Lora, lora_patches
from .plan import FilePlan
from .recipe import Recipe
from .stock import misread_by_stock, padding_may_mislead

FilePath = str | os.PathLike[str]

RECIPE_KEY, RECIPE_VERSION = "quantloader", 1
RESULT_VERSION = 1

_STALE_METADATA = ("modelspec.hash_sha256",)  # It is a hash of the old tensors.
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


@dataclass(frozen=True)
class ConversionResult:
    path: str
    file_bytes: int
    source_bytes: int
    layers: dict[str, str]  # The format of each quantized layer.
    high_precision: list[str]  # The other linear layers.
    merged_tensors: int
    stock_reads_it: bool
    warnings: list[Notice]

    def to_dict(self) -> dict[str, Any]:
        return {"version": RESULT_VERSION, **asdict(self)}

    def __str__(self) -> str:
        lines = [f"Wrote {self.path}: {size_text(self.file_bytes)}, from {size_text(self.source_bytes)}"]
        counts = [*Counter(self.layers.values()).most_common(), ("high precision", len(self.high_precision))]
        lines += [f"  {format}: {count} layer{'s' * (count != 1)}" for format, count in counts if count]
        if self.merged_tensors:
            lines.append(f"  LoRAs were merged into {self.merged_tensors} tensors.")
        if not self.stock_reads_it:
            lines.append("  ComfyUI's own loader cannot read this file: load it with this pack's nodes.")
        lines += [f"  Warning: {notice.message} {notice.remedy}".rstrip() for notice in self.warnings]
        return "\n".join(map(printable, lines))


def parse_size(text: str) -> int:
    """Bytes, from "12GB", "11.5 GiB" or "800M"."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise ValueError(f"{text!r} is not a size. Write it like 12GB, 11.5GiB or 800MB.")
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return round(float(found[1]) * (1024 if found[3] else 1000) ** power)


def _check_destination(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    real = Path(os.path.realpath(path))  # "new/../source" names no file yet, but will once its folders are made.
    if real.is_file() and any(real.samefile(file) for each in inputs for file in read_headers(each)):
        raise ValueError(f"{path} is one of this conversion's inputs. Choose another name for the output.")
    refuse_existing(path, overwrite)
    if path.suffix.lower() not in MODEL_SUFFIXES:
        raise ValueError(f"{path} must end in .safetensors, or ComfyUI will not read it.")


def _with_recipe(reading: Reading, recipe: Recipe, loras: Sequence[Lora], calibration: Path | None) -> Reading:
    """It names no folder, time or machine: the same input gives the same bytes, and a shared file tells nothing."""
    record = {
        "version": RECIPE_VERSION,
        "quantloader": __version__,
        **asdict(recipe),
        "loras": [{"name": lora.path.name, "strength": lora.strength} for lora in loras],
        "calibration_sha256": calibration and hashlib.sha256(calibration.read_bytes()).hexdigest(),
        "source_recipe": reading.metadata.get(RECIPE_KEY),
    }
    metadata = {key: value for key, value in reading.metadata.items() if key not in _STALE_METADATA}
    return replace(reading, metadata=metadata | {RECIPE_KEY: json.dumps(record)})


def _calibration_notices(planned: Reading, recipe: Recipe, statistics: dict[str, LayerStatistics]) -> list[Notice]:
    notices = []
    if statistics and (unseen := sorted(set(planned.layers) - set(statistics))):
        message = f"{list_briefly(unseen)}: did not run during calibration, so only the weights were used."
        notices.append(Notice(message, "Calibrate with a workflow that uses every input of the model."))
    if recipe.format == "mixed" and not any(layer.sensitivity for layer in statistics.values()):
        message = "The FP8 layers were chosen by type and depth, not by measurement."
        notices.append(Notice(message, "For a better choice, pass a calibration that ranked the layers."))
    return notices


def _padding_notices(planned: Reading) -> list[Notice]:
    schemes = {name: layer.scheme for name, layer in sorted(planned.layers.items())}
    padded = [name for name, scheme in schemes.items() if padding_may_mislead(name, scheme.shape[0], scheme.format)]
    if not padded:
        return []
    names = list_briefly(padded)
    message = f"{names}: stored with padded rows, from which ComfyUI's own loader may misjudge the model's size."
    return [Notice(message, "If that loader refuses the file, convert with for_stock (--for-stock).")]


def _patterns(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def convert(
    source: FilePath,
    destination: FilePath,
    format: str,
    *,
    loras: Sequence[FilePath | tuple[FilePath, float]] = (),
    calibration: FilePath | None = None,
    target_size: int | str | None = None,
    keep: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    search: bool = True,
    block_size: int = 64,
    for_stock: bool = False,
    dialect: str = "auto",
    overwrite: bool = False,
    device: torch.device | str | None = None,
    progress: Progress | None = None,
) -> ConversionResult:
    """Writes a checkpoint in another format. The options are those of `quantloader convert`.

    `progress(done, total)` is called after each tensor; raising from it cancels the conversion.
    """
    target_bytes = parse_size(target_size) if isinstance(target_size, str) else target_size
    recipe = Recipe(format, search, block_size, _patterns(keep), _patterns(include), target_bytes, for_stock)
    merged = [Lora(Path(each[0]), each[1]) if isinstance(each, tuple) else Lora(Path(each)) for each in loras]
    path, calibration = Path(destination), None if calibration is None else Path(calibration)
    _check_destination(path, overwrite, [Path(source), *(lora.path for lora in merged), *filter(None, [calibration])])

    # Stock ComfyUI drops the scales of a quantized file that has diffusers' names.
    reading = open_checkpoint(source, Options(dialect=dialect), FOR_CONVERTING)
    shapes = shapes_of(layer_values(reading, {}))
    for pattern in (*recipe.keep, *recipe.include):
        if not any(matches(name, [pattern]) for name in shapes):
            remedy = "`quantloader inspect --layers` lists the names."
            raise CheckpointError(source, f"None of its linear layers matches the pattern {pattern!r}.", remedy)
    statistics = {} if calibration is None else statistics_for(calibration, shapes)
    patches = lora_patches(reading, merged) if merged else {}

    reading = _with_recipe(reading, recipe, merged, calibration)
    device = quantizing_device() if device is None else torch.device(device)
    output = FilePlan(reading, recipe, patches, statistics, device).output()
    planned = output.reading
    if not planned.layers and recipe.format not in ("bf16", "same"):
        remedy = "Pick a diffusion model or text encoder, or name the layers to convert with an include pattern."
        raise CheckpointError(source, "None of its layers is left to quantize.", remedy)
    if for_stock and output.refused_by_stock:
        cause = "Stock ComfyUI cannot read this layer in the format that it has."
        raise CheckpointError(source, cause, "Convert to fp8-tensor, mxfp8 or nvfp4.", output.refused_by_stock[0])
    notices = [*planned.warnings, *_calibration_notices(planned, recipe, statistics), *_padding_notices(planned)]
    misread = planned.layers and misread_by_stock({*reading.tensors, *(f"{name}.weight" for name in shapes)})
    if misread:
        cause = f"It is {misread}, whose scales ComfyUI's own loader drops without an error."
        if for_stock:
            raise CheckpointError(source, cause, "Convert a version made for ComfyUI, or keep this one in 16 bits.")
        notices.append(Notice(cause, "It would render noise."))
    output.write(path, overwrite, progress)

    formats = {name: layer.scheme.format for name, layer in planned.layers.items()}
    formats |= {name: layer.format for name, layer in planned.foreign.items()}
    return ConversionResult(
        str(path),
        path.stat().st_size,
        reading.file_bytes,
        dict(sorted(formats.items())),
        [name for name in shapes if name not in formats],
        len(patches),
        not (output.refused_by_stock or misread),
        notices,
    )
