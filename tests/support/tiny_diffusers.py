"""Diffusers' Wan and Flux at a few thousand weights, and a call of each."""

import pytest
import torch

_SIZES = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1}
_CONFIGS = {
    "Wan": _SIZES | {"ffn_dim": 128, "text_dim": 64, "freq_dim": 32},
    "Flux": _SIZES
    | {"num_single_layers": 1, "joint_attention_dim": 64, "pooled_projection_dim": 32, "axes_dims_rope": (8, 12, 12)},
}


def build(family, **sizes):
    diffusers = pytest.importorskip("diffusers")
    model = getattr(diffusers, "WanTransformer3DModel" if family == "Wan" else "FluxTransformer2DModel")
    return model(**_CONFIGS[family] | sizes).eval()


@torch.no_grad()
def run(model):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    if "Wan" in type(model).__name__:
        return model(noise(1, 16, 1, 4, 4), torch.tensor([500]), noise(1, 3, 64)).sample
    ids = {"img_ids": noise(4, 3), "txt_ids": noise(3, 3)}
    return model(noise(1, 4, 64), noise(1, 3, 64), noise(1, 32), torch.tensor([0.5]), **ids).sample
