"""From one checkpoint to another: the `quantize` option's transformation, streamed to a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..loaders.checkpoint import Checkpoint, Notice
from ..loaders.errors import CheckpointError, list_briefly
from ..loaders.files.stamps import check_unchanged
from ..loaders.open import open_checkpoint
from ..loaders.options import Options
from ..loaders.provenance import PROVENANCE_KEY, STOCK_CANNOT, STOCK_READS, STOCK_UNKNOWN, Provenance
from ..loaders.quantize.integer import kitchen_runs
from ..loaders.quantize.lora_files import Lora
from ..loaders.quantize.plan import quantizing_device
from ..loaders.quantize_formats import AS_IS, EXPANDED, MIXED, W6A8
from ..loaders.state_dict import Progress
from .budget import mixed_targets
from .calibration.file import calibration_for, check_model
from .calibration.statistics import Calibration
from .diffusers import DiffusersOutput
from .export import Output, stored_bytes
from .loras import HostMerger, merge_loras
from .metadata import shareable_metadata
from .plan import FilePlan
from .recipe import MIXED_WITH, Recipe, parse_size
from .record import (
    MadeDifferently,
    amend_record,
    draft_provenance,
    list_differences,
    provenance_of,
    source_hashes,
    tuned_runs,
)
from .result import DIFFUSERS, HIGH_PRECISION, STOCK, THIS_PACK, ConversionResult
from .stock import is_clip, is_pruned, misread_by_stock, missing_for_stock, padding_may_mislead, scales_are_read
from .write import atomic_file, check_destination

FilePath = str | os.PathLike[str]

_HASHING_SPEED = 16  # For the progress bar: about this many bytes are hashed in the time that one is written.


def _calibration_notices(statistics: Calibration, tuned: list[str], output: Output) -> list[Notice]:
    notices = []
    if not tuned:
        message = "No weight was tuned: a calibration changes only the layers that this conversion rounds anew."
        notices.append(Notice(message, "Convert a 16-bit file to a smaller format."))
    if all(layer.directions is None for layer in statistics.values()):
        notices.append(Notice("The calibration is from an earlier version, and gains much less.", "Record it again."))
    if tuned and (unseen := sorted(set(output.formats()) - set(output.written_names(statistics)))):
        message = f"{list_briefly(unseen)}: did not run during calibration, so only the weights were used."
        notices.append(Notice(message, "Calibrate with a workflow that uses every input of the model."))
    return notices


def _ranking_notices(recipe: Recipe, statistics: Calibration) -> list[Notice]:
    if recipe.format != MIXED or any(layer.sensitivity for layer in statistics.values()):
        return []
    message = "The 8-bit layers were chosen by type and depth, not by measurement."
    return [Notice(message, "For a better choice, pass a calibration that ranked the layers.")]


def _version_notices(formats: Mapping[str, str]) -> list[Notice]:
    if W6A8 not in formats.values():
        return []
    message = "W6A8 needs ComfyUI 0.38 or newer, with comfy-kitchen 0.2.36 or newer."
    return [Notice(message, "" if kitchen_runs(W6A8) else "The one that is installed here is older: update ComfyUI.")]


def _padding_notices(planned: Checkpoint) -> list[Notice]:
    schemes = {name: layer.scheme for name, layer in sorted(planned.layers.items())}
    padded = [name for name, scheme in schemes.items() if padding_may_mislead(name, scheme.shape[0], scheme.variant)]
    if not padded:
        return []
    names = list_briefly(padded)
    message = f"{names}: stored with padded rows, from which ComfyUI's own loader may misjudge the model's size."
    return [Notice(message, "If that loader refuses the file, convert with for_stock (--for-stock).")]


def _stock_verdict(output: Output, required: bool) -> tuple[str, list[Notice]]:
    """Whether stock ComfyUI reads the file. If that is `required`, any doubt is an error."""
    planned, quantized = output.checkpoint, output.formats()
    if output.refused_by_stock and required:
        cause = "Stock ComfyUI cannot read this layer in the format that it has."
        remedy = "Convert to int8-convrot, fp8-tensor, w4a8 or nvfp4."
        raise CheckpointError(planned.path, cause, remedy, output.refused_by_stock[0])
    keys = output.keys()
    if isinstance(output, DiffusersOutput):
        return STOCK_CANNOT if quantized else STOCK_UNKNOWN, output.notices()
    if missing := missing_for_stock(keys):
        if required:
            raise CheckpointError(planned.path, missing, "Convert a version made for ComfyUI.")
        return STOCK_CANNOT, []
    if is_pruned(keys) or (quantized and is_clip(keys)):
        what = "a model with gaps between its blocks" if is_pruned(keys) else "a quantized CLIP text encoder"
        cause = f"ComfyUI's own loaders cannot run {what}."
        if required:
            raise CheckpointError(
                planned.path, cause, "Convert without for_stock (--for-stock), for this pack's loaders."
            )
        return STOCK_CANNOT, [Notice(cause, "They stop with an error on this file. Use this pack's loaders.")]
    if quantized and (kind := misread_by_stock(keys)):
        cause = f"It is {kind}, whose scales ComfyUI's own loader drops without an error."
        if required:
            raise CheckpointError(
                planned.path, cause, "Convert a version made for ComfyUI, or keep this one in 16 bits."
            )
        return STOCK_CANNOT, [Notice(cause, "It would render noise.")]
    if output.refused_by_stock:
        return STOCK_CANNOT, []
    if scales_are_read(quantized, keys):
        return (STOCK_UNKNOWN if _padding_notices(planned) else STOCK_READS), []
    if required:
        cause = (
            "It is not a whole diffusion model or text encoder of a kind that stock ComfyUI is known to read when "
            "quantized. The loaders of ControlNets and model patches, for example, drop the scales without an error."
        )
        remedy = "Keep it in 16 bits, or convert without for_stock (--for-stock) and check the pictures yourself."
        raise CheckpointError(planned.path, cause, remedy)
    return STOCK_UNKNOWN, []


def _programs(output: Output, stock_verdict: str) -> list[str]:
    if isinstance(output, DiffusersOutput) and output.is_known_to_open:
        return [THIS_PACK, DIFFUSERS]
    return [THIS_PACK, STOCK] if stock_verdict == STOCK_READS else [THIS_PACK]


def _progress_counter(total: int, progress: Progress | None) -> Callable[[int], None]:
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if progress:
            progress(done, total)

    return advance


def _can_reuse(
    path: Path, existing: Provenance, wanted: Provenance, source: Checkpoint, overwrite: bool, progress: Progress | None
) -> bool:
    """Whether the file at `path` was made from the same inputs. If not, and it may not be replaced, this raises."""
    advance = _progress_counter(sum(stamp.size for stamp in source.stamps), progress)
    found = list_differences(existing, wanted, lambda: source_hashes(source.stamps, advance))
    if overwrite:  # Another version of the pack may well write a better file.
        return not found and existing.record.get("quantloader") == wanted.record["quantloader"]
    if found:
        raise MadeDifferently(path, found, tuned_runs(existing.record))
    return True


def _write(
    output: Output, provenance: Provenance, path: Path, overwrite: bool, progress: Progress | None
) -> Provenance:
    """Returns the provenance as it was written, with the source's hash."""
    checkpoint = output.checkpoint
    advance = _progress_counter(
        _HASHING_SPEED * stored_bytes(checkpoint) + sum(stamp.size for stamp in checkpoint.stamps), progress
    )
    with atomic_file(path, output.most_bytes, overwrite) as file:
        provenance = amend_record(provenance, source_sha256=source_hashes(checkpoint.stamps, advance))
        for nbytes in output.write(file, path.parent, {PROVENANCE_KEY: provenance.to_text()}):
            advance(_HASHING_SPEED * nbytes)
        check_unchanged(checkpoint.stamps)
    return provenance


def _as_tuple(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def convert(
    source: FilePath,
    destination: FilePath | None,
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
    for_diffusers: bool = False,
    dialect: str = "auto",
    overwrite: bool = False,
    device: torch.device | str | None = None,
    progress: Progress | None = None,
    layer_formats: Mapping[str, str] | None = None,
    mixed_with: str = MIXED_WITH[0],
    allow_unmatched: bool = False,
    dry_run: bool = False,
    host_merger: HostMerger | None = None,
    reuse: bool = False,
    keep_metadata: str | Sequence[str] = (),
) -> ConversionResult:
    """Writes a checkpoint in another format. The options are those of `quantloader convert`.

    `progress(done, total)` is called after each tensor; raising from it cancels the conversion. A dry run needs no
    destination. `host_merger` lets a host apply the LoRAs with its own names and arithmetic. With `reuse`, a
    destination that was made from the same inputs is left as it is.
    """
    recipe = Recipe(
        format,
        search=search,
        block_width=block_size,
        keep=_as_tuple(keep),
        include=_as_tuple(include),
        target_bytes=parse_size(target_size) if isinstance(target_size, str) else target_size,
        stock=for_stock,
        layer_formats=tuple((layer_formats or {}).items()),
        mixed_with=mixed_with,
        keep_metadata=_as_tuple(keep_metadata),
        diffusers=for_diffusers,
    )
    merged = [Lora(Path(each[0]), each[1]) if isinstance(each, tuple) else Lora(Path(each)) for each in loras]
    calibration = None if calibration is None else Path(calibration)
    path = None if dry_run or destination is None else Path(destination)
    existing = provenance_of(path) if reuse and path is not None else None
    if path is not None:
        inputs = [Path(source), *(lora.path for lora in merged), *filter(None, [calibration])]
        check_destination(path, overwrite or existing is not None, inputs)
    elif not dry_run:
        raise ValueError("Name the file to write, or ask for a dry run (--dry-run).")

    # Stock ComfyUI drops the scales of a quantized file that has diffusers' names.
    checkpoint = open_checkpoint(source, Options(dialect=dialect), rename=True, stream=True)
    statistics, notices = Calibration(), []
    if calibration is not None:
        statistics = calibration_for(calibration, checkpoint)
        notices += check_model(calibration, statistics, checkpoint)
    merge = merge_loras(checkpoint, merged, allow_unmatched, host_merger)
    device = quantizing_device() if device is None else torch.device(device)
    provenance = draft_provenance(
        checkpoint, recipe, dialect, merged, merge.declared_gains, calibration, statistics.runs
    )
    metadata, dropped_metadata = shareable_metadata(checkpoint.metadata, recipe.keep_metadata)
    to_write = replace(merge.checkpoint, metadata=metadata | {PROVENANCE_KEY: provenance.to_text()})
    plan = FilePlan(to_write, recipe, merge.patches, statistics, device)
    targets = mixed_targets(plan, plan.targets()) if recipe.format == MIXED else plan.targets()
    output = plan.output(targets)
    tuned = output.written_names(plan.tuned_layers(targets))
    formats, runs = output.formats(), statistics.runs if tuned else 0
    if not formats and recipe.format not in (EXPANDED, AS_IS):
        remedy = "Pick a diffusion model or text encoder, or name the layers to convert with an include pattern."
        raise CheckpointError(source, "None of its layers is left to quantize.", remedy)
    output.check_readable()
    verdict, stock_notices = _stock_verdict(output, for_stock)
    notices += [*stock_notices, *_version_notices(formats), *merge.notices, *_ranking_notices(recipe, statistics)]
    if statistics:
        notices += _calibration_notices(statistics, tuned, output)
    provenance = amend_record(
        provenance,
        stock_reads=verdict,
        source_sha256=[],
        calibration_runs=runs,
        tuned_layers=len(tuned),
        dropped_metadata=len(dropped_metadata),
    )
    notices += [notice for match in plan.rules.matches for notice in match.notices()]
    if (
        path is not None
        and existing is not None
        and _can_reuse(path, existing, provenance, checkpoint, overwrite, progress)
    ):
        provenance = existing
    elif path is not None:
        provenance = _write(output, provenance, path, overwrite, progress)

    planned = output.checkpoint
    return ConversionResult(
        path="" if destination is None else str(Path(destination)),
        file_bytes=output.most_bytes if path is None else path.stat().st_size,
        source_bytes=checkpoint.file_bytes,
        layers=formats,
        high_precision=[name for name in output.written_names(plan.sources) if name not in formats],
        merged_tensors=len(merge.patches),
        stock_reads=verdict,
        warnings=[*planned.warnings, *checkpoint.load_warnings, *notices, *_padding_notices(planned)],
        bytes_by_format=output.quantized_bytes() | {HIGH_PRECISION: sum(s.nbytes for s in planned.tensors.values())},
        unmatched_keys={name: sorted(keys) for name, keys in merge.unmatched.items() if keys},
        provenance=provenance,
        dry_run=dry_run,
        reused=provenance is existing,
        patterns=plan.rules.matches,
        tuned_layers=tuned,
        tuned_runs=runs,
        opens_in=_programs(output, verdict),
        dropped_metadata=dropped_metadata,
    )
