"""A layer's float values, whatever form its file holds it in, with any LoRA's patch applied."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...ops.decode import decode_rows
from ...ops.packed import PackedWeight, crop_padding
from ..checkpoint import Checkpoint, KitchenLayerSpec, LayerSpec, LowRankSpec, TensorSpec
from ..corrections import Corrections
from ..errors import CheckpointError
from ..files.header import ASK_AUTHOR

# Adds a change, such as a LoRA's, to the float32 values of the given rows of a tensor, in place.
RowPatch = Callable[[torch.Tensor, slice], None]
RowReader = Callable[[slice], torch.Tensor]

_ELEMENTS_AT_ONCE = 1 << 21
_MOST_FLOAT32_ELEMENTS = 1 << 27  # Larger layers are held in bfloat16, to keep the memory bound.


@dataclass(frozen=True)
class StreamedTensor(TensorSpec):
    """A computed tensor that a writer can take a few rows at a time."""

    chunks: Callable[[], Iterator[torch.Tensor]] = lambda: iter(())


def row_slices(shape: tuple[int, ...]) -> Iterator[slice]:
    step = max(1, _ELEMENTS_AT_ONCE // math.prod(shape[1:]))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def not_finite(path: Path, layer: str) -> CheckpointError:
    remedy = "The model is damaged: use another version of it, or redo the merge or training that made it."
    return CheckpointError(path, "It holds NaN or infinite values.", remedy, layer)


@dataclass(frozen=True)
class LayerValues:
    path: Path
    name: str
    shape: tuple[int, ...]
    spec: LayerSpec | KitchenLayerSpec | TensorSpec
    smoothing: TensorSpec | None = None  # The layer's `pre_quant_scale`, which its values include.
    patch: RowPatch | None = None
    is_recomposed: bool = False  # `spec` gives the sum of quantized codes and a low-rank term.

    @property
    def is_quantized(self) -> bool:
        return self.is_recomposed or not isinstance(self.spec, TensorSpec)

    @property
    def asks_exact_inputs(self) -> bool:
        if isinstance(self.spec, KitchenLayerSpec):
            return bool(self.spec.declaration.get("full_precision_matrix_mult"))
        return isinstance(self.spec, LayerSpec) and self.spec.scheme.full_precision

    @property
    def format(self) -> str | None:
        """The name of the format, if it is one of ours."""
        return self.spec.scheme.variant if isinstance(self.spec, LayerSpec) else None

    @property
    def is_narrow(self) -> bool:
        """Whether its codes have fewer than 8 bits, so that the stored weight is narrower than the layer."""
        if isinstance(self.spec, KitchenLayerSpec):
            return self.spec.nbytes < math.prod(self.shape)
        return isinstance(self.spec, LayerSpec) and self.spec.scheme.code_type.bits < 8

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.shape[0], self.shape[1]

    def packed(self) -> PackedWeight:
        assert isinstance(self.spec, LayerSpec)
        weight = crop_padding(self.spec.load(), self.matrix_shape)
        if weight is None:
            cause = "Its weight has more rows or columns than its bias or pre_quant_scale, and they are not padding."
            raise CheckpointError(self.path, cause, ASK_AUTHOR, self.name)
        return weight

    def _stored_rows(self, device: torch.device) -> RowReader:
        if isinstance(self.spec, LayerSpec):
            weight = self.packed().to(device)
            index = torch.arange(self.shape[0], device=device)
            return lambda rows: decode_rows(weight, index[rows], torch.float32)
        tensor = self.spec.load() if isinstance(self.spec, TensorSpec) else self.spec.load(torch.float32).dequantize()
        return lambda rows: tensor[rows].to(device, torch.float32, copy=True)

    def open(self, device: torch.device) -> RowReader:
        """A function that gives any rows in float32, with the smoothing and the patch in them."""
        stored = self._stored_rows(device)
        smoothing = None if self.smoothing is None else self.smoothing.load().to(device, torch.float32)

        def read(rows: slice) -> torch.Tensor:
            values = stored(rows) if smoothing is None else stored(rows).mul_(smoothing)
            if self.patch is not None:
                self.patch(values, rows)
            return values

        return read

    def _chunks(self, device: torch.device) -> Iterator[tuple[slice, torch.Tensor]]:
        read = self.open(device)
        return ((rows, read(rows)) for rows in row_slices(self.shape))

    def values(self, device: torch.device) -> torch.Tensor:
        """The whole weight. It may be the file's own tensor, unless the layer is patched or quantized."""
        if isinstance(self.spec, TensorSpec) and self.smoothing is None and self.patch is None:
            return self.spec.load().to(device)
        dtype = torch.float32 if math.prod(self.shape) <= _MOST_FLOAT32_ELEMENTS else torch.bfloat16
        whole = torch.empty(self.shape, dtype=dtype, device=device)
        for rows, values in self._chunks(device):
            whole[rows] = values
        return whole

    def as_tensor(self, dtype: torch.dtype) -> StreamedTensor:
        def chunks() -> Iterator[torch.Tensor]:
            for _, values in self._chunks(torch.device("cpu")):
                if not (values := values.to(dtype)).isfinite().all():
                    raise not_finite(self.path, self.name)
                yield values

        nbytes = math.prod(self.shape) * dtype.itemsize
        return StreamedTensor(self.shape, dtype, nbytes, lambda: torch.cat(list(chunks())), chunks=chunks)


def _crop_shape(source: LayerValues, bias: TensorSpec | None) -> LayerValues:
    """ComfyUI's files record no logical shape, but a bias gives the height and a `pre_quant_scale` the width."""
    if not isinstance(source.spec, LayerSpec) or not source.spec.scheme.format.is_grouped:
        return source
    lengths = (
        min(stored, witness.shape[0]) if witness is not None and len(witness.shape) == 1 else stored
        for stored, witness in zip(source.shape, (bias, source.smoothing), strict=True)
    )
    return replace(source, shape=tuple(lengths))


def _add_low_rank(source: LayerValues, term: LowRankSpec) -> LayerValues:
    """An SVDQuant layer's codes are only what its low-rank term leaves, so they serve no other format."""
    codes, shape = replace(source, patch=None), source.shape

    def load() -> torch.Tensor:
        smoothed = codes.open(torch.device("cpu"))(slice(0, shape[0]))
        return Corrections(low_rank=term.load()).whole_weight(smoothed, torch.float32)

    spec = TensorSpec(shape, torch.float32, 2 * math.prod(shape), load, decoded=True)
    return LayerValues(source.path, source.name, shape, spec, patch=source.patch, is_recomposed=True)


def layer_values(checkpoint: Checkpoint, patches: Mapping[str, RowPatch]) -> dict[str, LayerValues]:
    """Every 2-D float weight, quantized or not, by layer name. `patches` go by key."""
    specs: dict[str, LayerSpec | KitchenLayerSpec | TensorSpec] = {
        key.removesuffix(".weight"): spec
        for key, spec in checkpoint.tensors.items()
        if key.endswith(".weight") and spec.dtype.is_floating_point
    }
    sources = {}
    for name, spec in sorted((specs | checkpoint.layers | checkpoint.kitchen_layers).items()):
        shape = spec.scheme.shape if isinstance(spec, LayerSpec) else spec.shape
        if len(shape) == 2 and all(shape):
            smoothing = checkpoint.tensors.get(f"{name}.pre_quant_scale")
            source = LayerValues(checkpoint.path, name, tuple(shape), spec, smoothing, patches.get(f"{name}.weight"))
            sources[name] = _crop_shape(source, checkpoint.tensors.get(f"{name}.bias"))
            if name in checkpoint.low_rank:
                sources[name] = _add_low_rank(sources[name], checkpoint.low_rank[name])
    return sources


def shapes_of(sources: Mapping[str, LayerValues]) -> dict[str, tuple[int, int]]:
    return {name: source.matrix_shape for name, source in sources.items()}
