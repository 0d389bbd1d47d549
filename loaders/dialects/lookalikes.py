"""Grouped formats from ComfyUI, convert_to_quant, Lightricks and ModelOpt, which can look identical.

ComfyUI puts the even column in the high nibble and swizzles the scales. ModelOpt puts it in the low nibble, and
swizzles NVFP4 scales on request without recording that.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch

from ...ops.decode import decode
from ...ops.formats import CODE_TYPES, FORMATS, MXFP8, Format
from ...ops.packed import PackedWeight
from ...ops.swizzle import swizzled_shape
from ..checkpoint import Notice
from ..evidence.nibble_order import is_low_nibble_first
from ..evidence.scale_order import LIKELY_LEAD, contradiction, find_order, order_of
from ..files.config import LAYER_TABLE_KEY, MODELOPT
from ..files.shards import has_export_name
from ..stored.grouped import Grouped, codes_per_byte, usual_format, usual_grouped
from ..stored.layer import Dialect, Specs, StoredFile, StoredLayer
from . import modelopt

_COMFYUI = "ComfyUI"
_SWAP = "swap_weight_nibbles"
_NONE = "none"  # As a doubt: no dialect gives the other reading.


@dataclass(frozen=True)
class _ByteOrder:
    """How a file's layers are read. ModelOpt as the producer means the low nibble first."""

    producer: str
    swizzled: bool
    reason: str
    doubt: str = ""  # The other dialects that remain possible.
    undecided: bool = False  # Loading then needs the dialect option.


def _format(layer: StoredLayer) -> Format | None:
    held, labelled = usual_format(layer), FORMATS.get(layer.declared_kind)
    if labelled is None or not labelled.is_grouped or "weight_scale_2" in layer.parts:
        return held
    # In a header, ModelOpt gives the FP8 layers of a mixed export the same label as the others.
    if codes_per_byte(labelled) > 1 and layer.declared_by == "header" and layer.parts["weight"].is_fp8:
        return held
    return labelled


def claims(layer: StoredLayer) -> bool:
    weight = layer.parts.get("weight")
    if weight is None or (weight.is_float and "weight_scale" not in layer.parts):
        return False
    return _format(layer) is not None


def _unlike_comfyui(item: Grouped) -> bool:
    """ComfyUI pads the codes to whole groups on both axes, and the scales no further than the swizzle needs."""
    padded = all(length % item.format.group == 0 for length in item.stored_shape)
    return not padded or item.grid != swizzled_shape(item.stored_shape[0], item.groups)


def _modelopt_trace(source: StoredFile, first: Grouped) -> str:
    """Where the file names ModelOpt, if that can be about layers like this one."""
    declared_by, metadata = first.layer.declared_by, source.files.metadata
    if first.layer.format in modelopt.LABELS:
        return "the header"
    config = source.sidecar.config if declared_by else source.sidecar.needed()
    if config is None or config.producer != MODELOPT:
        return ""
    if not declared_by:
        return config.place
    if declared_by == "comfy_quant":
        # ModelOpt writes none. So a sidecar is another model's, and a header came from this file's source if ComfyUI
        # saved the file (it adds the prompt) or if the config does not provide for all that the file holds.
        own = config.in_header and "prompt" not in metadata and config.covers(source.sidecar.bits)
    else:
        # ModelOpt marks each of its files as "pt", which ComfyUI's tools have no reason to.
        exported = metadata.get("format") == "pt" and has_export_name(source.files.files[0])
        own = config.covers({CODE_TYPES[first.format.codes].bits}) and (config.in_header or exported)
    return config.place if own else ""


def _sign_of_export(source: StoredFile, first: Grouped) -> str:
    """What suggests that ModelOpt wrote a file whose header has lost its name. Users rename their downloads."""
    metadata, config = source.files.metadata, source.sidecar.config
    is_named = has_export_name(source.files.files[0])
    if is_named and config and config.producer == MODELOPT and config.covers({CODE_TYPES[first.format.codes].bits}):
        return f"{config.place} names ModelOpt"
    if metadata.get("format") == "pt" and (is_named or metadata.keys() == {"format", LAYER_TABLE_KEY}):
        return "it is marked as ModelOpt marks its exports"
    return ""


def _declared(items: list[Grouped], source: StoredFile, order: bool | None, why: str) -> _ByteOrder:
    """For layers that ComfyUI's markers declare, with no trace of ModelOpt, and whose grids could be swizzled."""
    reason = "ComfyUI's markers declare them, and nothing of this file's names ModelOpt"
    if items[0].layer.declared_by == "comfy_quant":
        if order is False:
            return _ByteOrder(_COMFYUI, True, f"{reason}, but {why}", undecided=True)
    elif order is False:  # ModelOpt can write the header's table too.
        return _ByteOrder(MODELOPT, False, f"the header declares them as ComfyUI does, but {why}")
    elif items[0].has_nibbles and (sign := _sign_of_export(source, items[0])):
        reason = f"the header declares them as both ComfyUI and ModelOpt do, and {sign}"
        return _ByteOrder(_COMFYUI, True, reason, undecided=True)
    return _ByteOrder(_COMFYUI, True, reason)


def _chosen(items: list[Grouped], source: StoredFile) -> _ByteOrder:
    chosen = _COMFYUI if source.dialect == "comfyui" else MODELOPT
    swizzled = chosen == _COMFYUI or (items[0].has_nibbles and source.dialect == "modelopt-swizzled")
    if message := contradiction(items, swizzled, "the dialect option"):
        source.warnings.append(Notice(message, 'If the output is noise, set dialect to "auto".'))
    return _ByteOrder(chosen, swizzled, f'dialect is set to "{source.dialect}"')


def _from_modelopt(items: list[Grouped], source: StoredFile, place: str, order: bool | None, why: str) -> _ByteOrder:
    declared_by, has_nibbles, doubt = items[0].layer.declared_by, items[0].has_nibbles, ""
    if order is None:
        order = source.sidecar.declared_order()
    if has_nibbles and order is None and place == "the header":
        # Only the post-processing that can swizzle puts the config there, so a weak sample is the best guide left.
        order = find_order(items, LIKELY_LEAD)[0]
        if order is None:
            return _ByteOrder(MODELOPT, False, f"{place} names ModelOpt, but {why}", undecided=True)
    if has_nibbles and order is not False and declared_by == "comfy_quant":
        return _ByteOrder(_COMFYUI, True, f"comfy_quant declares them, but {place} names ModelOpt", undecided=True)
    if has_nibbles and order and place != "the header":
        doubt = '"comfyui"'
    swizzled = declared_by == "comfy_quant" if order is None else order
    if has_nibbles and source.sidecar.heed(_SWAP):
        # SGLang's way to say "high nibble first". Some builders set it without changing a byte.
        if swizzled:
            return _ByteOrder(_COMFYUI, True, f"{place} sets {_SWAP}, and {why}", '"modelopt-swizzled"')
        return _ByteOrder(
            MODELOPT, False, f"{place} sets {_SWAP}, but {why}, which goes with the low nibble first", _NONE
        )
    return _ByteOrder(MODELOPT, swizzled, f"{place} names ModelOpt, and {why}", doubt)


def _is_from_lightricks(source: StoredFile) -> bool:
    """They publish LTX for ComfyUI, under its prefix and with the model's config in the header, but with no marker."""
    has_config = '"transformer"' in source.files.metadata.get("config", "")
    return has_config and "model.diffusion_model.transformer_blocks.0.scale_shift_table" in source.files.entries


def _decide(items: list[Grouped], source: StoredFile) -> _ByteOrder:
    source.sidecar.declared_order()  # Heeded, if only where the data does not show the order.
    if source.dialect != "auto":
        source.sidecar.heed(_SWAP)
        return _chosen(items, source)
    order, why = find_order(items)
    layout = _from_metadata(items, source, order, why)
    # Only comfy_quant tensors are past doubt, since ModelOpt writes none.
    is_certain = items[0].layer.declared_by == "comfy_quant" and not layout.undecided
    if not order or not items[0].has_nibbles or is_certain or (low_first := is_low_nibble_first(items)) is None:
        return layout
    reason = f"{why}, and the sizes of its feed-forward layers' rows and columns show the order of the nibbles"
    return _ByteOrder(MODELOPT if low_first else _COMFYUI, True, reason)


def _from_metadata(items: list[Grouped], source: StoredFile, order: bool | None, why: str) -> _ByteOrder:
    """`order` and `why` are what the scales themselves show."""
    if place := _modelopt_trace(source, items[0]):
        return _from_modelopt(items, source, place, order, why)
    if items[0].layer.declared_by and (order is not False or all(item.fits(swizzled=True) for item in items)):
        return _declared(items, source, order, why)
    if order is False:
        return _ByteOrder(MODELOPT, False, why)
    if not items[0].has_nibbles:
        return _ByteOrder(_COMFYUI, True, why) if order else _ByteOrder(MODELOPT, False, why, undecided=True)
    if order and any(map(_unlike_comfyui, items)):
        return _ByteOrder(MODELOPT, True, f"{why}, and the padding is not ComfyUI's")
    if _is_from_lightricks(source):
        return _ByteOrder(_COMFYUI, True, f"it is laid out as Lightricks publish LTX, and {why}")
    return _ByteOrder(_COMFYUI, True, f"no marker or config names their producer, and {why}", undecided=True)


def _load_if_all_agree(item: Grouped, refusal: Notice) -> PackedWeight:
    """An all-zero or constant layer is the same in every order."""
    first, *others = (
        item.spec(swizzled=swizzled, low_first=low_first).load()
        for swizzled, low_first in ((True, False), (True, True), (False, True))
        if item.fits(swizzled)
    )
    values = decode(first, torch.float32)
    if not all(torch.equal(decode(other, torch.float32), values) for other in others):
        raise item.layer.error(refusal.message, refusal.remedy)
    return first


def _read_alike(items: list[Grouped], source: StoredFile) -> Specs:
    layout, name = _decide(items, source), items[0].format.name.upper()
    low_first = layout.producer == MODELOPT
    if layout.undecided:
        # The report can still describe the file, so the refusal waits until a weight is loaded.
        others = '"modelopt-swizzled", then "modelopt"' if items[0].has_nibbles else '"modelopt"'
        refusal = Notice(
            f"The byte order of the {name} layers is ambiguous: {layout.reason}.",
            f'Set dialect to "comfyui"; if the output is noise, try {others}.',
        )
        source.warnings.append(refusal)
    else:
        nibbles = f"{'low' if low_first else 'high'} nibble first, " if items[0].has_nibbles else ""
        order = f"{nibbles}{'swizzled' if layout.swizzled else 'linear'} scales"
        source.evidence.append(f"{name} layers are read as {layout.producer}'s ({order}): {layout.reason}.")
    if layout.doubt:
        message = f"The evidence on the byte order of the {name} layers is not conclusive: {layout.reason}."
        way_out = "use another version of the model" if layout.doubt == _NONE else f"set dialect to {layout.doubt}"
        source.warnings.append(Notice(message, f"If the output is noise, {way_out}."))

    for item in items:
        swizzled = order_of(item, layout.swizzled) if source.dialect == "auto" and low_first else layout.swizzled
        spec = item.spec(swizzled=swizzled, low_first=low_first)
        if layout.undecided:
            spec = replace(spec, load=partial(_load_if_all_agree, item, refusal))
        by_ctq = not low_first and "orig_dtype" in item.layer.declaration
        source.producers[
            "unknown producer" if layout.undecided else "convert_to_quant" if by_ctq else layout.producer
        ] += 1
        yield item.layer, spec


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    kinds: dict[tuple[str, str], list[Grouped]] = {}
    for layer in layers:
        format = _format(layer)
        assert format is not None
        kinds.setdefault((format.name, layer.declared_by), []).append(usual_grouped(layer, format))
    if [layer for layer in layers if layer.format == "hybrid_mxfp8" and layer.take("weight_scalar")]:
        source.evidence.append("weight_scalar only approximates the MXFP8 block scales, which are used in its place.")
    for items in kinds.values():
        yield from _read_alike(items, source)


DIALECT = Dialect(
    claims,
    read,
    scale_keys=("weight_scale", "weight_scale_2"),
    labels={"hybrid_mxfp8": MXFP8.name, **modelopt.GROUPED_LABELS},
    methods=modelopt.METHODS,
    settings=modelopt.SETTINGS,
)
