"""The tensors that no dialect took. Each is the model's own, or a scale or codes that are reported or refused."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import partial

import torch

from ..checkpoint import Notice, TensorSpec
from ..errors import list_briefly, shortened
from ..files.header import Entry
from ..stored.layer import StoredFile, StoredLayer
from ..stored.specs import decoded_spec

# Names that only a quantizer gives, names that only a model gives, and names that are suspect beside codes.
_QUANTIZER_KEY = re.compile(
    r"\w*weight_(scale|scalar|global_scale|zero_point|g_idx|s_rel|s_channel|codebook|qdata|per_tensor_scale)\w*"
    r"|scale_weight|scale_input|input_(scale|scale_inv|global_scale|absmax|zero_point)|_?pre_quant_scale|svdquant_lora_[ab]"
)
_MODEL_KEY = re.compile(r"^scale$|(layer|logit|embed)_scale|scale_shift")
_SCALE_LIKE = re.compile(r"scal(e|ing)|zero|a(bs)?max|smooth|^weight_|^_weight_")
_TRANSFORM_LIKE = re.compile(r"hadamard|(^|_)rot(at|_|$)|svd|lora|perm|g_idx|codebook|bitmask|proj_(up|down)|(^|_)lut$")
_SCALE_OF = re.compile(r"(.+?)[._]_?scales?(_inv|_2)?")
# These say how to quantize activations or a cache, so leaving them out only makes the result more exact.
_INPUT_KEYS = ("input_scale", "scale_input")
_OUTPUT_KEYS = ("output_scale", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_LARGEST_ZERO_POINT = 1 << 24
# Names that only codes have, and names of the integers that a model keeps for itself.
_CODES_KEY = re.compile(r"weight|qdata|qbytes|packed|codes|quant|(^|_)w?q(w|$)", re.IGNORECASE)
_MODEL_INTEGERS = re.compile(r"mask|ind(ex|ices)|(^|_)ids?$|^bias$|token|spiece|tekken")


def _is_codes(entry: Entry | None) -> bool:
    return entry is not None and entry.dtype.itemsize == 1 and len(entry.shape) >= 2


def _is_models_own(name: str) -> bool:
    """A bare "scale" may be a quantizer's too."""
    return name != "scale" and bool(_MODEL_KEY.search(name))


def _is_unknown_scale(name: str, entry: Entry, beside_codes: bool, entries: dict[str, Entry]) -> bool:
    # A file that was simply cast to FP8 has its own small parameters in FP8 too. No quantizer's scale vector is.
    if _MODEL_KEY.search(name) or (entry.is_fp8 and len(entry.shape) < 2):
        return False
    owner = _SCALE_OF.fullmatch(entry.key)
    return bool(beside_codes and (_SCALE_LIKE.search(name) or _TRANSFORM_LIKE.search(name))) or bool(
        owner and _is_codes(entries.get(owner[1]))
    )


def _is_unknown_codes(name: str, entry: Entry, layer: StoredLayer) -> bool:
    """Whether this is a quantized weight under a name that no dialect has."""
    if entry.is_float or entry.dtype.is_complex or entry.dtype in (torch.bool, torch.int64) or entry.numel <= 1:
        return False
    if entry.is_fp8:  # A file that was simply cast to FP8 has its own parameters in FP8, and no scales beside them.
        floats = (key for key, other in layer.parts.items() if not other.is_fp8)
        scales = (key for key in floats if _SCALE_LIKE.search(key) and not _is_models_own(key))
        return len(entry.shape) >= 2 and ("qdata" in name or (layer.codes is None and any(scales)))
    if _MODEL_INTEGERS.search(name):
        return False
    return _is_codes(entry) or bool(_CODES_KEY.search(name))


def _refuse_unknown_codes(layer: StoredLayer) -> None:
    for name, entry in layer.parts.items():
        if _is_unknown_codes(name, entry, layer):
            others = ", ".join(key for key in layer.parts if key not in (name, "bias"))
            beside = f" (beside {shortened(others)})" if others else ""
            cause = (
                f"Its {shortened(name)} holds {entry.type_name} codes in a format that this pack does not know{beside}."
            )
            raise layer.error(cause, "Update the pack, or use another version of the model.")


def _ordinary(layer: StoredLayer, entry: Entry) -> TensorSpec:
    if entry.is_fp8:
        return decoded_spec(entry, lambda: layer.tensor(entry).float())
    return TensorSpec(entry.shape, entry.dtype, entry.nbytes, partial(layer.tensor, entry))


def _pre_quant_scale(layer: StoredLayer, entry: Entry, shape: tuple[int, ...], slack: int) -> TensorSpec:
    if len(shape) < 2 or entry.numel not in entry.shape or not 0 <= shape[-1] - entry.numel <= slack:
        raise layer.wrong_shape(entry, shape)
    load, dtype = layer.floats(entry), entry.dtype if entry.is_float else torch.float32
    return TensorSpec((entry.numel,), dtype, entry.nbytes, lambda: load().to(dtype).reshape(-1))


def _check_unread(layer: StoredLayer) -> None:
    weight = layer.parts.get("weight")
    if weight is None and layer.declaration:
        raise layer.error("It is declared as quantized, but its weight is missing.")
    if weight is not None and _is_codes(weight) and (layer.format or weight.dtype in (torch.uint8, torch.int8)):
        raise layer.error(f"Its weight holds {weight.type_name} codes, but their weight_scale is missing.")


def _is_quantizer_key(name: str, source: StoredFile) -> bool:
    return name in source.vocabulary.scale_keys or bool(_QUANTIZER_KEY.fullmatch(name))


def _under_codes(name: str, quantized: Collection[str]) -> bool:
    """Whether this is a part of a quantized layer, such as `<layer>.rotation`. A linear layer has none of its own."""
    while name := name.rpartition(".")[0]:
        if name in quantized:
            return True
    return False


def _is_strange(name: str, entry: Entry, layer: StoredLayer, quantized: Collection[str]) -> bool:
    if _under_codes(layer.name, quantized):
        return not name.endswith("amax")  # What a calibration saw.
    if layer.name not in quantized or not layer.name or name == "bias":
        return False
    # A file that was simply cast to FP8 has its own small parameters in FP8 too.
    return not entry.is_fp8 and not _is_models_own(name)


def _report(source: StoredFile, unused: list[str], strange: list[str], unquantized: list[str]) -> None:
    if unused:
        source.warnings.append(Notice(f"{list_briefly(unused)}: not used, since those activations stay unquantized."))
    if strange:
        message = f"{list_briefly(strange)}: beside quantized codes, but taken for the model's own parameter."
        source.warnings.append(Notice(message, "If the output is noise, use another version of the model."))
    if unquantized:
        source.evidence.append(
            f"{list_briefly(unquantized)}: declared as quantized, but stored and read as plain floats."
        )


def read_leftovers(
    source: StoredFile, layers: dict[str, StoredLayer], quantized: dict[str, tuple[tuple[int, ...], int]]
) -> dict[str, TensorSpec]:
    """`quantized` gives each layer that a dialect read its shape, and how many of its columns may be padding."""
    tensors, unused, strange, unquantized = {}, [], [], []
    for layer in layers.values():
        weight, was_read = layer.parts.get("weight"), layer.name in quantized
        owned = was_read or weight is not None
        if not was_read:
            _check_unread(layer)
            _refuse_unknown_codes(layer)
            if layer.declaration:
                unquantized.append(layer.name)
        for name, entry in layer.parts.items():
            is_quantizers = _is_quantizer_key(name, source)
            if name == "pre_quant_scale" and owned:
                shape, slack = quantized[layer.name] if weight is None else (weight.shape, 0)
                tensors[entry.key] = _pre_quant_scale(layer, entry, shape, slack)
            elif (name in _INPUT_KEYS and owned) or (name in _OUTPUT_KEYS and was_read):
                unused.append(entry.key)
            elif name in _ZERO_POINTS and was_read and entry.nbytes <= _LARGEST_ZERO_POINT:
                if any(source.files.read_bytes(entry, entry.nbytes)):
                    raise layer.error(f"Its {name} is not zero, and this pack reads only symmetric formats.")
            elif is_quantizers and not owned:
                raise layer.error(f"It has a {shortened(name)} but no weight: the scale is orphaned.")
            elif is_quantizers or _is_unknown_scale(name, entry, was_read, source.files.entries):
                cause = f"Its {shortened(name)} belongs to no format that this pack knows, and cannot be left out."
                raise layer.error(cause, "Update the pack, or use another version of the model.")
            else:
                tensors[entry.key] = _ordinary(layer, entry)
                if _is_strange(name, entry, layer, quantized):
                    strange.append(entry.key)
    _report(source, unused, strange, unquantized)
    return tensors
