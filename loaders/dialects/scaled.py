"""8-bit codes times a grid of scales. Most producers write this, and differ only in the scale's key and shape."""

from __future__ import annotations

import math

import torch

from ...ops.formats import FP8, FP8_DTYPES, PER_CHANNEL, PER_TENSOR
from ..checkpoint import TensorSpec
from ..errors import list_briefly
from ..evidence.tiles import Scaled, find_tiles
from ..files.config import COMPRESSED_TENSORS, DEEPSEEK, MODELOPT
from ..files.header import Entry
from ..stored.layer import CODES, Dialect, Specs, StoredFile, StoredLayer, suffix
from ..stored.specs import code_type, decoded_spec, matrix_shape, scaled_spec
from .modelopt import FP8_LABELS

SCALE_KEYS = ("weight_scale", "scale_weight", "weight_scale_inv")  # All three multiply.
# convert_to_quant appends the scales' granularity to ComfyUI's labels.
_LABELS = [f"{label}_{kind}" for label in FP8.comfy_labels.values() for kind in ("rowwise", "blockwise", "block3d")]
_BYTE_SAMPLES = 4
_SETTINGS = """
    activation_scheme activation_scale_ub dequantize expert_dtype fmt ignored_layers modules_to_convert
    modules_to_not_convert scale_fmt weight_block_size
"""


def _scale_key(layer: StoredLayer) -> str | None:
    key = next((key for key in SCALE_KEYS if key in layer.parts), None)
    # DeepSeek's own inference code calls its tile grid `scale`, as many models call a parameter of their own.
    if key is None and layer.parts["weight"].is_fp8 and (scale := layer.parts.get("scale")):
        return "scale" if len(scale.shape) == 2 == len(layer.parts["weight"].shape) and not scale.is_fp8 else None
    return key


def claims(layer: StoredLayer) -> bool:
    return "weight" in layer.parts and _scale_key(layer) is not None


def _producer(item: Scaled) -> str:
    layer, key = item.layer, suffix(item.scale)
    if layer.format.startswith("float8"):
        return "convert_to_quant" if layer.format.count("_") > 1 or "orig_dtype" in layer.declaration else "ComfyUI"
    if key == "scale_weight":
        return "legacy scaled FP8" if layer.marker and item.scale.numel == 1 else "Musubi Tuner"
    if key != "weight_scale":
        return DEEPSEEK
    if layer.format or len(item.scale.shape) == 4 or layer.source.sidecar.names(MODELOPT):
        return MODELOPT
    return COMPRESSED_TENSORS if layer.source.sidecar.names(COMPRESSED_TENSORS) else "scaled FP8"


def _plain_block(item: Scaled) -> tuple[int, int] | None:
    """The block, where the scale's shape alone gives it."""
    (rows, columns), shape = matrix_shape(item.layer, item.codes), item.scale.shape
    if item.scale.numel == 1:
        return PER_TENSOR
    if shape in ((rows,), (rows, 1), (rows, 1, 1)):  # On a square weight too, [N] is for the rows.
        return PER_CHANNEL
    if len(shape) == 3 and shape[::2] == (rows, 1) and shape[1] and columns % shape[1] == 0:
        return 1, columns // shape[1]
    return None


def _code_values(layer: StoredLayer, codes: Entry, scale: torch.Tensor) -> torch.Tensor:
    stored = layer.tensor(codes)
    if codes.is_fp8 or codes.dtype == torch.int8:
        return stored.float()
    if not codes.is_float:
        return stored.view(FP8_DTYPES[code_type(layer, codes)]).float()
    # Codes that were widened still need their scale. A weight that was never divided by it must not get it.
    values = stored.float()
    if (scale == 1).all() or any(torch.equal(values, values.to(dtype).float()) for dtype in CODES):
        return values
    cause = f"It has a scale, but its weight is {codes.type_name} and holds no FP8 values, so the scale may be stale."
    raise layer.error(cause, "Use the original model, or a version that was quantized from it.")


def _decoded(item: Scaled) -> TensorSpec:
    """A convolution or a vector, or a matrix in a type that no kernel takes."""
    layer, shape, load_scale = item.layer, item.codes.shape, item.scale_values
    if not item.codes.dtype.is_floating_point:
        code_type(layer, item.codes)
    flat, grid = shape, item.scale.shape
    if item.scale.numel == 1:
        grid = ()
    elif shape and grid[:1] == shape[:1] and item.scale.numel == shape[0]:
        grid = (shape[0],) + (1,) * (len(shape) - 1)
    elif len(grid) != len(shape) or any(size not in (1, full) for size, full in zip(grid, shape, strict=True)):
        by_row = len(grid) == 3 and grid[::2] == (*shape[:1], 1) and grid[1] and math.prod(shape[1:]) % grid[1] == 0
        if not by_row:
            raise layer.wrong_shape(item.scale, shape)
        flat = (shape[0], grid[1], math.prod(shape[1:]) // grid[1])

    def load() -> torch.Tensor:
        scale = load_scale().reshape(grid)
        values = _code_values(layer, item.codes, scale).reshape(flat) * scale
        return values.masked_fill_(scale == 0, 0).reshape(shape)

    return decoded_spec(item.codes, load)


def scaled_specs(items: list[Scaled], source: StoredFile) -> Specs:
    """For any dialect's FP8 or INT8. A matrix stays packed, and anything else is decoded."""
    blocks: dict[StoredLayer, tuple[int, int] | None] = {}
    for item in items:
        if len(item.codes.shape) == 2 and item.codes.dtype in (*CODES, torch.uint8, torch.int8):
            blocks[item.layer] = _plain_block(item)
    blocks |= find_tiles([item for item in items if blocks.get(item.layer, PER_TENSOR) is None], source)
    for item in items:
        if block := blocks.get(item.layer):
            yield item.layer, scaled_spec(item.layer, item.codes, item.scale_values, block, item.layer.input_scale())
        else:
            yield item.layer, _decoded(item)


def declared_tile(layer: StoredLayer) -> tuple[int, int] | None:
    size = layer.fields.get("group_size")
    return (size, size) if type(size) is int and size > 0 else None


def _prove_e4m3(untyped: list[Scaled], source: StoredFile) -> None:
    """For bytes of no declared type. Only e4m3 reaches 0x7C to 0x7E and never 0x7F, which is its NaN."""
    untyped = sorted((item for item in untyped if item.codes.numel), key=lambda item: item.codes.nbytes)
    peaks = [int((source.files.sample(item.codes, item.codes.nbytes) & 0x7F).max()) for item in untyped[:_BYTE_SAMPLES]]
    if not any(peaks):
        return
    if not 0x7C <= max(peaks) <= 0x7E:
        cause = "Its weight is stored as bytes of no declared type, and their values are not those of scaled FP8 e4m3."
        raise untyped[0].layer.error(cause)
    names = list_briefly([item.layer.name for item in untyped])
    source.evidence.append(f"{names}: bytes of no declared type, whose largest values show that they are FP8 e4m3.")


def read(layers: list[StoredLayer], source: StoredFile) -> Specs:
    items = [
        Scaled(layer, layer.parts["weight"], layer.need(_scale_key(layer) or ""), declared_tile(layer))
        for layer in layers
    ]
    for item in items:
        item.layer.take("weight")
        if not item.codes.dtype.is_floating_point and item.codes.dtype != torch.uint8:
            cause = f"Its weight holds {item.codes.type_name} integers, in a format that this pack does not know."
            raise item.layer.error(cause, "Update the pack, or use another version of the model.")
        source.producers[_producer(item)] += 1
    keys = " and ".join(sorted({suffix(item.scale) for item in items}))
    source.evidence.append(f"FP8 weights are multiplied by their {keys}, whose shape gives each layer's blocks.")
    _prove_e4m3([i for i in items if i.codes.dtype == torch.uint8 and not (i.layer.format or i.layer.marker)], source)
    return scaled_specs(items, source)


DIALECT = Dialect(
    claims,
    read,
    scale_keys=SCALE_KEYS,
    labels=dict.fromkeys((*_LABELS, *FP8_LABELS), FP8.name),
    fields=("group_size", "orig_dtype"),
    methods=("fp8", "fbgemm_fp8"),
    settings=tuple(_SETTINGS.split()),
)
