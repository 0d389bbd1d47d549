import torch

from ..packed import FP8_DTYPES
from .base import PackedLayout, PackedParams


class MXFP8Layout(PackedLayout):
    """FP8 codes with a power-of-two scale for each 32. The format has no scale over those, so `scale` is always 1."""

    DEFAULT_FORMAT = "mxfp8"

    @classmethod
    def state_dict_tensors(cls, qdata: torch.Tensor, params: PackedParams) -> dict[str, torch.Tensor]:
        assert params.block_scale is not None
        # The scales stay uint8: ComfyUI's dynamic VRAM reader does not know safetensors' e8m0 dtype.
        return {"": cls._typed(qdata, FP8_DTYPES[params.scheme.codes]), "_scale": params.block_scale}
