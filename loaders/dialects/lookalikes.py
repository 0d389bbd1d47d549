"""NVFP4 and MXFP8 from ComfyUI, convert_to_quant and ModelOpt, whose names, dtypes and shapes can be identical.

ComfyUI puts the even column in the high nibble and swizzles the scales. ModelOpt puts it in the low nibble, and
swizzles NVFP4 scales on request without recording that.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch

from ...ops.decode import decode
from ...ops.formats import FORMATS, MXFP8
from ...ops.packed import PackedWeight
from ...ops.swizzle import swizzled_shape
from ..evidence.config import MODELOPT
from ..evidence.declarations import MODELOPT_FORMATS, MXFP8_FORMATS, NVFP4_FORMATS
from ..evidence.scale_order import LIKELY_LEAD, find_order, order_of
from ..files.shards import has_export_name
from ..reading.canonical import Grouped, usual_mxfp8, usual_nvfp4
from ..reading.stored import Specs, StoredFile, StoredLayer
from ..spec import Notice

_COMFYUI = "ComfyUI"
_TRY = "If the output is noise, set dialect to {}."


@dataclass(frozen=True)
class _Verdict:
    producer: str
    swizzled: bool
    reason: str
    doubt: str = ""  # The other dialects that remain possible.
    undecided: bool = False


def _is_nvfp4(layer: StoredLayer) -> bool:
    # In a header, ModelOpt gives the FP8 layers of a mixed export the same label as the others.
    label_holds = layer.declared_by == "comfy_quant" or not layer.parts["weight"].is_fp8
    if "weight_scale_2" in layer.parts or (layer.format in NVFP4_FORMATS and label_holds):
        return True
    scales = layer.parts.get("weight_scale")
    return layer.parts["weight"].dtype == torch.uint8 and scales is not None and scales.is_fp8


def claims(layer: StoredLayer) -> bool:
    weight, scales = layer.parts.get("weight"), layer.parts.get("weight_scale")
    if weight is None or (weight.is_float and scales is None):
        return False
    if _is_nvfp4(layer) or layer.format in MXFP8_FORMATS:
        return True
    if scales is None or scales.dtype != torch.uint8 or len(scales.shape) != 2 or len(weight.shape) != 2:
        return False
    # Fewer e8m0 scales than this are tiles.
    return scales.shape[0] >= weight.shape[0] and scales.shape[1] * MXFP8.group >= weight.shape[1]


def _unlike_comfyui(item: Grouped) -> bool:
    """ComfyUI pads the codes to whole groups on both axes, and the scales no further than the swizzle needs."""
    padded = all(length % FORMATS[item.layout].group == 0 for length in item.stored_shape)
    return not padded or item.grid != swizzled_shape(item.stored_shape[0], item.groups)


def _modelopt_trace(source: StoredFile, first: Grouped) -> str:
    """Where the file names ModelOpt, if that can be about layers like this one."""
    declared_by, metadata = first.layer.declared_by, source.checkpoint.metadata
    if first.layer.format in MODELOPT_FORMATS:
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
        exported = metadata.get("format") == "pt" and has_export_name(source.checkpoint.files[0])
        own = config.covers({4 if first.layout == "nvfp4" else 8}) and (config.in_header or exported)
    return config.place if own else ""


def _declared(items: list[Grouped], source: StoredFile, order: bool | None, why: str) -> _Verdict:
    """For layers that ComfyUI's markers declare, with no trace of ModelOpt, and whose grids could be swizzled."""
    reason = "ComfyUI's markers declare them, and nothing of this file's names ModelOpt"
    if items[0].layer.declared_by == "comfy_quant":
        if order is False:
            return _Verdict(_COMFYUI, True, f"{reason}, but {why}", '"modelopt"')
    elif order is False:  # ModelOpt can write the header's table too.
        return _Verdict(MODELOPT, False, f"the header declares them as ComfyUI does, but {why}", '"comfyui"')
    elif items[0].layout == "nvfp4" and has_export_name(source.checkpoint.files[0]):
        config = source.sidecar.config
        if config and config.producer == MODELOPT and config.covers({4}):
            reason = f"the header declares them as ComfyUI does, but {config.place} names ModelOpt"
            return _Verdict(_COMFYUI, True, reason, '"modelopt-swizzled"')
    return _Verdict(_COMFYUI, True, reason)


def _decide(items: list[Grouped], source: StoredFile) -> _Verdict:
    declared_by, nvfp4 = items[0].layer.declared_by, items[0].layout == "nvfp4"
    if source.dialect != "auto":
        chosen = _COMFYUI if source.dialect == "comfyui" else MODELOPT
        swizzled = chosen == _COMFYUI or (nvfp4 and source.dialect == "modelopt-swizzled")
        return _Verdict(chosen, swizzled, f'dialect is set to "{source.dialect}"')

    order, why = find_order(items)
    if place := _modelopt_trace(source, items[0]):
        doubt = ""
        if nvfp4 and order is None and place == "the header":
            # Only the post-processing that can swizzle puts the config there, so a weak sample is the best guide left.
            order = find_order(items, LIKELY_LEAD)[0]
            doubt = '"modelopt"' if order else '"modelopt-swizzled"'
        if nvfp4 and order is not False and (declared_by == "comfy_quant" or (order and place != "the header")):
            doubt = '"comfyui"'
        swizzled = declared_by == "comfy_quant" if order is None else order
        return _Verdict(MODELOPT, swizzled, f"{place} names ModelOpt, and {why}", doubt)
    if declared_by and (order is not False or all(item.fits(swizzled=True) for item in items)):
        return _declared(items, source, order, why)
    if order is False:
        return _Verdict(MODELOPT, False, why)
    if not nvfp4:
        return _Verdict(_COMFYUI, True, why) if order else _Verdict(MODELOPT, False, why, undecided=True)
    if order and any(map(_unlike_comfyui, items)):
        return _Verdict(MODELOPT, True, f"{why}, and the padding is not ComfyUI's")
    return _Verdict(_COMFYUI, True, f"no marker or config names their producer, and {why}", undecided=True)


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
    verdict, name = _decide(items, source), items[0].layout.upper()
    low_first = verdict.producer == MODELOPT
    if verdict.undecided:
        # The report can still describe the file, so the refusal waits until a weight is loaded.
        others = '"modelopt-swizzled", then "modelopt"' if name == "NVFP4" else '"modelopt"'
        refusal = Notice(
            f"The byte order of the {name} layers is ambiguous: {verdict.reason}.",
            f'Set dialect to "comfyui"; if the output is noise, try {others}.',
        )
        source.warnings.append(refusal)
    else:
        nibbles = f"{'low' if low_first else 'high'} nibble first, " * (name == "NVFP4")
        order = f"{nibbles}{'swizzled' if verdict.swizzled else 'linear'} scales"
        source.evidence.append(f"{name} layers are read as {verdict.producer}'s ({order}): {verdict.reason}.")
    if verdict.doubt:
        message = f"The evidence on the byte order of the {name} layers is not conclusive: {verdict.reason}."
        source.warnings.append(Notice(message, _TRY.format(verdict.doubt)))

    for item in items:
        swizzled = order_of(item, verdict.swizzled) if source.dialect == "auto" and low_first else verdict.swizzled
        spec = item.spec(swizzled=swizzled, low_first=low_first)
        if verdict.undecided:
            spec = replace(spec, load=partial(_load_if_all_agree, item, refusal))
        by_ctq = not low_first and "orig_dtype" in item.layer.declaration
        source.producers[
            "unknown producer" if verdict.undecided else "convert_to_quant" if by_ctq else verdict.producer
        ] += 1
        yield item.layer, spec


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    kinds: dict[tuple[str, str], list[Grouped]] = {}
    for layer in layers:
        item = usual_nvfp4(layer) if _is_nvfp4(layer) else usual_mxfp8(layer)
        kinds.setdefault((item.layout, layer.declared_by), []).append(item)
    if [layer for layer in layers if layer.format == "hybrid_mxfp8" and layer.take("weight_scalar")]:
        source.evidence.append("weight_scalar only approximates the MXFP8 block scales, which are used in its place.")
    for items in kinds.values():
        yield from _read_alike(items, source)
