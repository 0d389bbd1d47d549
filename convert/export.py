"""A `Checkpoint` as a file: which tensors and declarations each layer becomes."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import torch
from comfy_kitchen.float_utils import roundup

from ..loaders.checkpoint import Checkpoint, KitchenLayerSpec
from ..loaders.corrections import LOW_RANK_KEYS, Corrections
from ..loaders.errors import CheckpointError
from ..loaders.files.config import LAYER_TABLE_KEY
from ..loaders.files.header import MAX_JSON_BYTES, MAX_TENSORS
from ..loaders.kitchen_formats import AWQ_LABEL
from ..loaders.quantize.integer import ComputedLayer, format_name
from ..loaders.quantize.values import StreamedTensor, not_finite
from ..loaders.report import size_text
from ..loaders.save import declaration_tensor, layer_tensors, own_declaration, stock_reads
from ..ops.formats import FP8_DTYPES, PER_CHANNEL
from ..ops.packed import PackedWeight
from ..ops.scheme import Scheme
from ..ops.swizzle import TILE_ROWS
from .stock import is_clip, is_pruned
from .write import Writer, header_room

_DECLARATION_BYTES = 200  # With room for an input_scale.
_CHECKED_AT_ONCE = 1 << 22


def _layer_bytes(checkpoint: Checkpoint, name: str) -> int:
    """With any low-rank term, which is written in float32."""
    layer, term = checkpoint.layers[name], checkpoint.low_rank.get(name)
    return layer.nbytes + (4 * term.rank * sum(layer.scheme.shape) if term else 0)


def stored_bytes(checkpoint: Checkpoint) -> int:
    others = sum(spec.nbytes for specs in (checkpoint.kitchen_layers, checkpoint.tensors) for spec in specs.values())
    return others + sum(_layer_bytes(checkpoint, name) for name in checkpoint.layers)


def _stored_shapes(layer: KitchenLayerSpec) -> dict[str, tuple[int, ...]]:
    if isinstance(layer, ComputedLayer):
        return layer.stored_shapes
    return {suffix: tuple(tensor.shape) for suffix, tensor in layer.stored().items()}


def _musubi_layers(checkpoint: Checkpoint, asked: bool) -> dict[str, Scheme]:
    """The layers to store under Musubi's keys: its blocks, and the per-channel layers that it falls back to."""
    schemes = {name: spec.scheme for name, spec in checkpoint.layers.items() if spec.scheme.format_name == "fp8"}
    blocks = {
        name: scheme
        for name, scheme in schemes.items()
        if scheme.variant == "fp8-block" and scheme.shape[1] % scheme.block[1] == 0
    }
    rows = {name: scheme for name, scheme in schemes.items() if scheme.block == PER_CHANNEL}
    return blocks | rows if blocks or asked else {}


def _musubi_tensors(name: str, weight: PackedWeight) -> dict[str, torch.Tensor]:
    scale = weight.scale if weight.scheme.block == PER_CHANNEL else weight.scale.unsqueeze(2)
    # Musubi computes in the scales' dtype, so they are bfloat16 unless that would round them.
    scale = scale.bfloat16() if torch.equal(scale.bfloat16().float(), scale) else scale
    tensors = {f"{name}.weight": weight.qdata.view(FP8_DTYPES[weight.scheme.codes]), f"{name}.scale_weight": scale}
    return tensors if weight.input_scale is None else tensors | {f"{name}.scale_input": weight.input_scale}


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.reshape(-1).split(_CHECKED_AT_ONCE) if tensor.numel() else ()


class Output:
    def __init__(self, checkpoint: Checkpoint, musubi: bool) -> None:
        self.checkpoint = checkpoint
        self._musubi = _musubi_layers(checkpoint, musubi)
        self.metadata = dict(checkpoint.metadata)
        if self._musubi:
            # Given Musubi's tensors alone, stock ComfyUI drops the scales and renders noise. This makes it refuse.
            layers = {name: own_declaration(scheme) for name, scheme in self._musubi.items()}
            self.metadata[LAYER_TABLE_KEY] = json.dumps({"format_version": "1.0", "layers": layers}, sort_keys=True)
        if (self.formats() and is_clip(self.keys())) or (is_pruned(self.keys()) and not self._musubi):
            # Stock would misread these whatever is declared. It fails on a table that has no layers.
            self.metadata[LAYER_TABLE_KEY] = json.dumps({"format_version": "1.0"})
        self.refused_by_stock = [
            name
            for name, layer in checkpoint.layers.items()
            if name in checkpoint.low_rank or not stock_reads(layer.scheme, self._is_smoothed(name))
        ]
        data_bytes = stored_bytes(checkpoint) + _DECLARATION_BYTES * len(checkpoint.layers)
        data_bytes += sum(len(json.dumps(layer.declaration)) for layer in checkpoint.kitchen_layers.values())
        self._shapes = dict(self._possible_tensors())
        # Stock loads a zero point's layer without it, and knows AWQ only in some newer versions.
        self.refused_by_stock += [
            name
            for name, layer in checkpoint.kitchen_layers.items()
            if layer.format == AWQ_LABEL or f"{name}.weight_correction" in self._shapes
        ]
        self._room = header_room(self._shapes, self.metadata, data_bytes)
        self.most_bytes = self._room + data_bytes

    def formats(self) -> dict[str, str]:
        """Of each quantized layer."""
        formats = {name: layer.scheme.variant for name, layer in self.checkpoint.layers.items()}
        formats |= {name: format_name(each) for name, each in self.checkpoint.kitchen_layers.items()}
        return dict(sorted(formats.items()))

    def keys(self) -> set[str]:
        """Without those of scales and markers."""
        return {*self.checkpoint.tensors, *(f"{name}.weight" for name in self.formats())}

    def written_names(self, layers: Iterable[str]) -> list[str]:
        """The names that these layers of the source have in the file."""
        return list(layers)

    def quantized_bytes(self) -> dict[str, int]:
        """By format, the largest first."""
        checkpoint, sizes = self.checkpoint, Counter[str]()
        for name, format in self.formats().items():
            sizes[format] += (
                _layer_bytes(checkpoint, name) if name in checkpoint.layers else checkpoint.kitchen_layers[name].nbytes
            )
        return dict(sizes.most_common())

    def check_readable(self) -> None:
        """Refuses a file that our own reader would."""
        if self._room - 8 > MAX_JSON_BYTES or len(self._shapes) > MAX_TENSORS:
            cause = (
                f"Converted, it would have {len(self._shapes):,} tensors and a header of {size_text(self._room)}, "
                "which is more than this pack reads."
            )
            raise CheckpointError(self.checkpoint.path, cause, "Remove large pictures or notes from its metadata.")

    def _is_smoothed(self, name: str) -> bool:
        return f"{name}.pre_quant_scale" in self.checkpoint.tensors

    def _possible_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name, layer in self.checkpoint.layers.items():
            shape = tuple(roundup(length, TILE_ROWS) for length in layer.scheme.shape)
            suffixes = ["weight", "weight_scale", "comfy_quant"]
            if layer.scheme.format.is_grouped and layer.scheme.format.stores_float_scale:
                suffixes.append("weight_scale_2")
            if name in self.checkpoint.low_rank:
                suffixes += LOW_RANK_KEYS
            yield from ((f"{name}.{suffix}", shape) for suffix in suffixes)
            yield f"{name}.input_scale", ()
        for name, kitchen in self.checkpoint.kitchen_layers.items():
            yield from ((f"{name}.{suffix}", shape) for suffix, shape in _stored_shapes(kitchen).items())
            yield f"{name}.comfy_quant", kitchen.shape
        yield from ((key, spec.shape) for key, spec in self.checkpoint.tensors.items())

    def _layer_tensors(self, name: str) -> dict[str, torch.Tensor]:
        weight = self.checkpoint.layers[name].load()
        codes = weight.scheme.code_type
        if codes.lowest_nan and any(
            (piece & codes.magnitude_mask).max() >= codes.lowest_nan for piece in _pieces(weight.qdata)
        ):
            raise not_finite(self.checkpoint.path, name)
        return self.encode(name, weight)

    def encode(self, name: str, weight: PackedWeight) -> dict[str, torch.Tensor]:
        """The layer's tensors, by key."""
        if name in self._musubi:
            return _musubi_tensors(name, weight)
        smoothing, term = self.checkpoint.tensors.get(f"{name}.pre_quant_scale"), self.checkpoint.low_rank.get(name)
        corrections = Corrections(smoothing.load() if smoothing else None, term.load() if term else None)
        tensors = layer_tensors(f"{name}.", weight, corrections)
        tensors.pop(f"{name}.pre_quant_scale", None)  # It is written with the other plain tensors.
        return tensors

    def _add_plain(self, writer: Writer, key: str) -> None:
        spec = self.checkpoint.tensors[key]
        if isinstance(spec, StreamedTensor):
            writer.add_chunks(key, spec.dtype, spec.shape, spec.chunks())
            return
        tensor = spec.load()
        if tensor.is_floating_point() and any(piece.isnan().any() for piece in _pieces(tensor)):
            raise not_finite(self.checkpoint.path, key.removesuffix(".weight"))
        writer.add(key, tensor)

    def _add_all(self, writer: Writer) -> Iterator[int]:
        """Yields the bytes that each step was planned to take."""
        beside_layer = defaultdict(list)  # Quantizing a layer may change these, so they follow it.
        for key in sorted(self.checkpoint.tensors):
            if (name := key.rpartition(".")[0]) in self.checkpoint.layers:
                beside_layer[name].append(key)
            else:
                self._add_plain(writer, key)
                yield self.checkpoint.tensors[key].nbytes
        for name, kitchen in sorted(self.checkpoint.kitchen_layers.items()):
            for suffix, tensor in sorted(kitchen.stored().items()):
                writer.add(f"{name}.{suffix}", tensor)
            writer.add(f"{name}.comfy_quant", declaration_tensor(kitchen.declaration))
            yield kitchen.nbytes
        for name in sorted(self.checkpoint.layers):
            for key, tensor in self._layer_tensors(name).items():
                writer.add(key, tensor)
            for key in beside_layer[name]:
                self._add_plain(writer, key)
            yield _layer_bytes(self.checkpoint, name) + sum(
                self.checkpoint.tensors[k].nbytes for k in beside_layer[name]
            )

    def write(self, file: BinaryIO, folder: Path, metadata: Mapping[str, str]) -> Iterator[int]:
        """Yields the bytes that each step was planned to take. `metadata` replaces entries that were no shorter."""
        with closing(Writer(file, self._room, folder)) as writer:
            yield from self._add_all(writer)
            writer.finish(self.metadata | dict(metadata))
