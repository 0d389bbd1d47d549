"""A `Reading` as a file: which tensors and declarations each layer becomes."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch

from ..loaders.evidence.declarations import LAYER_TABLE_KEY
from ..loaders.quantize.values import StreamedTensor, not_finite
from ..loaders.serialize import declaration_tensor, declare, layer_tensors, own_declaration, stock_reads
from ..loaders.spec import Reading
from ..loaders.state_dict import Progress
from ..ops.formats import FP8_DTYPES, PER_CHANNEL
from ..ops.packed import PackedWeight
from ..ops.scheme import Scheme
from ..ops.swizzle import TILE_ROWS, round_up
from .atomic import atomic_file
from .writer import Writer, header_room

_DECLARATION_BYTES = 200  # With room for an input_scale.
_LOWEST_NAN = {"e4m3": 0x7F, "e5m2": 0x7C}  # Without the sign. In e5m2 it is infinity.
_CHECKED_AT_ONCE = 1 << 22


def stored_bytes(reading: Reading) -> int:
    return sum(spec.nbytes for specs in (reading.layers, reading.foreign, reading.tensors) for spec in specs.values())


def _musubi_layers(reading: Reading, asked: bool) -> dict[str, Scheme]:
    """The layers to store under Musubi's keys: its blocks, and the per-channel layers that it falls back to."""
    schemes = {name: spec.scheme for name, spec in reading.layers.items() if spec.scheme.layout == "fp8"}
    blocks = {
        name: scheme
        for name, scheme in schemes.items()
        if scheme.format == "fp8-block" and scheme.shape[1] % scheme.block[1] == 0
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
    def __init__(self, reading: Reading, musubi: bool) -> None:
        self.reading = reading
        self._musubi = _musubi_layers(reading, musubi)
        self.metadata = dict(reading.metadata)
        if self._musubi:
            # Given Musubi's tensors alone, stock ComfyUI drops the scales and renders noise. This makes it refuse.
            layers = {name: own_declaration(scheme) for name, scheme in self._musubi.items()}
            self.metadata[LAYER_TABLE_KEY] = json.dumps({"format_version": "1.0", "layers": layers}, sort_keys=True)
        self.refused_by_stock = [
            name for name, layer in reading.layers.items() if not stock_reads(layer.scheme, self._is_smoothed(name))
        ]
        data_bytes = stored_bytes(reading) + _DECLARATION_BYTES * len(reading.layers)
        data_bytes += sum(len(json.dumps(layer.declaration)) for layer in reading.foreign.values())
        self._room = header_room(dict(self._possible_tensors()), self.metadata, data_bytes)
        self.most_bytes = self._room + data_bytes

    def _is_smoothed(self, name: str) -> bool:
        return f"{name}.pre_quant_scale" in self.reading.tensors

    def _possible_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name, layer in self.reading.layers.items():
            shape = tuple(round_up(length, TILE_ROWS) for length in layer.scheme.shape)
            yield from ((f"{name}.{suffix}", shape) for suffix in ("weight", "weight_scale", "comfy_quant"))
            yield f"{name}.input_scale", ()
            if layer.scheme.layout == "nvfp4":
                yield f"{name}.weight_scale_2", shape
        for name, foreign in self.reading.foreign.items():
            yield from ((f"{name}.{suffix}", tuple(tensor.shape)) for suffix, tensor in foreign.stored().items())
            yield f"{name}.comfy_quant", foreign.shape
        yield from ((key, spec.shape) for key, spec in self.reading.tensors.items())

    def _layer_tensors(self, name: str) -> dict[str, torch.Tensor]:
        weight = self.reading.layers[name].load()
        lowest_nan = _LOWEST_NAN.get(weight.scheme.codes)
        if lowest_nan and any((piece & 0x7F).max() >= lowest_nan for piece in _pieces(weight.qdata)):
            raise not_finite(self.reading.path, name)
        if name in self._musubi:
            return _musubi_tensors(name, weight)
        declaration = declare(weight, self._is_smoothed(name))
        return layer_tensors(f"{name}.", weight) | {f"{name}.comfy_quant": declaration_tensor(declaration)}

    def _add_plain(self, writer: Writer, key: str) -> None:
        spec = self.reading.tensors[key]
        if isinstance(spec, StreamedTensor):
            writer.add_chunks(key, spec.dtype, spec.shape, spec.chunks())
            return
        tensor = spec.load()
        if tensor.is_floating_point() and any(piece.isnan().any() for piece in _pieces(tensor)):
            raise not_finite(self.reading.path, key.removesuffix(".weight"))
        writer.add(key, tensor)

    def _add_all(self, writer: Writer) -> Iterator[int]:
        """Yields the bytes that each step was planned to take."""
        beside_layer = defaultdict(list)  # Quantizing a layer may change these, so they follow it.
        for key in sorted(self.reading.tensors):
            if (name := key.rpartition(".")[0]) in self.reading.layers:
                beside_layer[name].append(key)
            else:
                self._add_plain(writer, key)
                yield self.reading.tensors[key].nbytes
        for name, foreign in sorted(self.reading.foreign.items()):
            for suffix, tensor in sorted(foreign.stored().items()):
                writer.add(f"{name}.{suffix}", tensor)
            writer.add(f"{name}.comfy_quant", declaration_tensor(foreign.declaration))
            yield foreign.nbytes
        for name in sorted(self.reading.layers):
            for key, tensor in self._layer_tensors(name).items():
                writer.add(key, tensor)
            for key in beside_layer[name]:
                self._add_plain(writer, key)
            yield self.reading.layers[name].nbytes + sum(self.reading.tensors[k].nbytes for k in beside_layer[name])

    def write(self, path: Path, overwrite: bool, progress: Progress | None) -> None:
        done, total = 0, stored_bytes(self.reading)
        with (
            atomic_file(path, self.most_bytes, overwrite) as file,
            closing(Writer(file, self._room, path.parent)) as writer,
        ):
            for nbytes in self._add_all(writer):
                done += nbytes
                if progress:
                    progress(done, total)
            writer.finish(self.metadata)
