import torch

from ..packed import FP8_DTYPES
from .base import PackedLayout, PackedParams


class FP8Layout(PackedLayout):
    """FP8 codes under a float32 grid. One block shape covers per-tensor, per-channel, 1xB and tile scales."""

    DEFAULT_FORMAT = "fp8-tensor"

    @classmethod
    def state_dict_tensors(cls, qdata: torch.Tensor, params: PackedParams) -> dict[str, torch.Tensor]:
        return {"": cls._typed(qdata, FP8_DTYPES[params.scheme.codes]), "_scale": cls._scalar_if_single(params.scale)}
