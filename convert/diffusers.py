"""What diffusers' `from_single_file` makes of a file that we write, without this pack.

It reads FP8 and NVFP4 in one layout, which `loaders/dialects/diffusers_bfl.py` describes. Given ComfyUI's layout and
no config, it would take the codes for weights and drop the scales.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from ..loaders.checkpoint import Checkpoint, LayerSpec, Notice, TensorSpec
from ..loaders.corrections import SMOOTHING
from ..loaders.dialects.diffusers_bfl import declare
from ..loaders.errors import CheckpointError
from ..loaders.families.naming import DiffusersModel
from ..loaders.families.renaming import diffusers_names, find_diffusers_model, find_original_model, specs_of
from ..loaders.save import DIFFUSERS_GUARD_KEY
from ..ops.formats import FP8, NVFP4, WHOLE
from ..ops.packed import PackedWeight
from ..ops.swizzle import unswizzle
from .export import Output
from .stock import is_controlnet

_GUARD_TEXT = (
    b"This tensor is here to stop diffusers' from_single_file, which would drop this file's scales. Load the file with "
    b"quantloader.load_model, or convert it with `quantloader convert --for-diffusers`."
)
_CONVERT_ANEW = "Convert to fp8-channel or nvfp4, from a 16-bit file if there is one."


def _find_model(checkpoint: Checkpoint) -> DiffusersModel | None:
    match = find_original_model(checkpoint) or find_diffusers_model(specs_of(checkpoint))
    return None if match is None else match.model


def with_guard(checkpoint: Checkpoint) -> Checkpoint:
    """Makes `from_single_file` fail on a file in ComfyUI's layout, unless it would anyway.

    It unwraps an entry called "state_dict", and raises when that is a tensor. ComfyUI passes over the key.
    """
    # Narrower codes have another shape than the weight, which it refuses.
    schemes = [layer.scheme for layer in checkpoint.layers.values()]
    full_width = [scheme.format.code_shape(scheme.shape) == scheme.shape for scheme in schemes]
    full_width += [layer.format == "int8_tensorwise" for layer in checkpoint.kitchen_layers.values()]
    if not full_width or not all(full_width):
        return checkpoint
    model = _find_model(checkpoint)
    if not (model.single_file if model else is_controlnet(specs_of(checkpoint))):
        return checkpoint
    text = torch.tensor(list(_GUARD_TEXT), dtype=torch.uint8, device="cpu")
    guard = TensorSpec((len(text),), torch.uint8, len(text), text.clone)
    return replace(checkpoint, tensors=checkpoint.tensors | {DIFFUSERS_GUARD_KEY: guard})


def _check_layers(checkpoint: Checkpoint) -> None:
    def refuse(name: str, what: str) -> None:
        raise CheckpointError(checkpoint.path, f"Diffusers cannot read {what}.", _CONVERT_ANEW, name)

    for name, other in checkpoint.kitchen_layers.items():
        refuse(name, f"its format, {other.format}")
    for name, layer in checkpoint.layers.items():
        scheme = layer.scheme
        if name in checkpoint.low_rank or f"{name}.{SMOOTHING}" in checkpoint.tensors:
            refuse(name, "its smoothing or its low-rank term")
        if scheme.format not in (FP8, NVFP4) or scheme.codes != scheme.format.codes or scheme.block[1] != WHOLE:
            refuse(name, f"its format, {scheme.variant} with {scheme.codes} codes")
        if scheme.shape[1] % scheme.format.group:
            refuse(name, f"NVFP4 of {scheme.shape[1]} columns")


def _with_row_scales(layer: LayerSpec) -> LayerSpec:
    """Only its size changes here, so that the plan has room for a scale in each row."""
    return replace(layer, nbytes=layer.nbytes + 4 * (layer.scheme.shape[0] - layer.scheme.grid[0]))


def _fp8_tensors(weight: PackedWeight) -> dict[str, torch.Tensor]:
    rows, block_rows = weight.scheme.shape[0], weight.scheme.block_shape[0]
    scale = weight.scale.flatten().repeat_interleave(block_rows)[:rows]
    return {"weight": weight.qdata.view(torch.float8_e4m3fn), "weight_scale": scale}


def _nvfp4_tensors(weight: PackedWeight, block_scale: torch.Tensor) -> dict[str, torch.Tensor]:
    rows, columns = weight.scheme.shape
    codes, grid = weight.qdata[:rows], unswizzle(block_scale)[:rows, : columns // NVFP4.group]
    # Diffusers insists on one. With 1, the inputs' own block scales cover values up to 448 * 6.
    input_scale = torch.ones((), device="cpu") if weight.input_scale is None else weight.input_scale
    return {
        "weight": codes << 4 | codes >> 4,
        "weight_scale": grid.contiguous().view(torch.float8_e4m3fn),
        "weight_scale_2": weight.scale[0, 0].clone(),
        "input_scale": input_scale,
    }


class DiffusersOutput(Output):
    """A file with exactly the keys of diffusers' model, which `from_single_file` then takes without converting them."""

    def __init__(self, planned: Checkpoint) -> None:
        _check_layers(planned)
        self.model, match = _find_model(planned), find_original_model(planned)
        self._new_names: dict[str, list[str]] | None = None
        if match is not None:
            planned, self._new_names = diffusers_names(planned, match), {}
            for name, sources in planned.stored_names.items():
                for source in sources:
                    self._new_names.setdefault(source, []).append(name)
        layers = {
            name: _with_row_scales(layer) if layer.scheme.format is FP8 else layer
            for name, layer in planned.layers.items()
        }
        exact = [name for name, layer in layers.items() if layer.scheme.full_precision]
        metadata = planned.metadata | declare(exact) if layers else planned.metadata
        super().__init__(replace(planned, layers=layers, metadata=metadata), musubi=False)

    def written_names(self, layers: Iterable[str]) -> list[str]:
        if self._new_names is None:
            return list(layers)
        return list(dict.fromkeys(name for layer in layers for name in self._new_names.get(layer, ())))

    def encode(self, name: str, weight: PackedWeight) -> dict[str, torch.Tensor]:
        if weight.block_scale is None:
            tensors = _fp8_tensors(weight)
        elif (weight.scale == weight.scale[0]).all():
            tensors = _nvfp4_tensors(weight, weight.block_scale)
        else:
            cause = "Diffusers cannot read NVFP4 whose parts have scales of their own."
            raise CheckpointError(self.checkpoint.path, cause, _CONVERT_ANEW, name)
        return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}

    @property
    def is_known_to_open(self) -> bool:
        return self.model is not None and self.model.single_file

    def notices(self) -> list[Notice]:
        remedy = "In diffusers, load it with quantloader.load_model."
        if self.model is None:
            message = "This pack knows no class of diffusers' for this model, so its layers keep their names."
            return [Notice(message, f"from_single_file opens it only if those are its own. {remedy}")]
        if not self.model.single_file:
            return [Notice(f"As of version 0.44, diffusers has no from_single_file for {self.model.name}.", remedy)]
        return []
