import torch

from .base import PackedLayout, PackedParams


class NVFP4Layout(PackedLayout):
    """Four-bit codes, an e4m3 scale for each 16, and a float32 scale over those."""

    DEFAULT_FORMAT = "nvfp4"

    @classmethod
    def get_logical_shape_from_storage(cls, storage_shape: tuple[int, ...]) -> tuple[int, ...]:
        return storage_shape[0], storage_shape[1] * 2

    @classmethod
    def state_dict_tensors(cls, qdata: torch.Tensor, params: PackedParams) -> dict[str, torch.Tensor]:
        assert params.block_scale is not None
        return {
            "": qdata,
            "_scale": cls._typed(params.block_scale, torch.float8_e4m3fn),
            "_scale_2": cls._scalar_if_single(params.scale),
        }
