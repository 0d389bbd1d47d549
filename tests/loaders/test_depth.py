"""A model of a published width with too few blocks. diffusers' default configs are the published models'."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import quantloader
from quantloader.loaders.checkpoint import Checkpoint, TensorSpec
from quantloader.loaders.evidence.depth import check_depth

MODELS = """
    WanTransformer3DModel FluxTransformer2DModel Flux2Transformer2DModel ChromaTransformer2DModel
    HunyuanVideoTransformer3DModel QwenImageTransformer2DModel QwenImage21Transformer2DModel LTXVideoTransformer3DModel
    LTX2VideoTransformer3DModel ZImageTransformer2DModel Lumina2Transformer2DModel Krea2Transformer2DModel
    MiniMaxH3Transformer3DModel
"""


def warnings_for(shapes):
    tensors = {key: TensorSpec(tuple(shape), torch.bfloat16, 0, None) for key, shape in shapes.items()}
    check_depth(checkpoint := Checkpoint(Path("model"), 0, {}, "unquantized", {}, {}, tensors))
    return [notice.message for notice in checkpoint.warnings]


def first_blocks(shapes, count):
    numbers = {key: next((int(part) for part in key.split(".") if part.isdigit()), 0) for key in shapes}
    return {key: shape for key, shape in shapes.items() if numbers[key] < count}


@pytest.mark.parametrize("name", MODELS.split())
def test_a_published_model_is_whole_and_its_first_blocks_are_not(name):
    with torch.device("meta"):
        model = getattr(pytest.importorskip("diffusers"), name)()
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    assert not warnings_for(shapes)
    assert "only a part of a model: it has 4 of" in warnings_for(first_blocks(shapes, 4))[0]
    if any(key.startswith("single_") for key in shapes):
        assert "0 single blocks" in warnings_for({key: shapes[key] for key in shapes if "single_" not in key})[0]


def wan(width, blocks, prefix=""):
    return {f"{prefix}blocks.{index}.ffn.2.weight": (width, 16) for index in range(blocks)}


def test_only_a_published_width_counts_and_no_add_on():
    assert "has 29 of model.blocks" in warnings_for(wan(1536, 29, "model."))[0]
    assert not warnings_for(wan(1536, 30) | wan(1536, 2, "adapter."))
    assert not warnings_for(wan(1024, 2))
    assert not warnings_for(wan(1536, 6) | {"controlnet_blocks.0.weight": (1536, 1536)})


def test_a_renamed_first_shard_loads_with_a_warning(tmp_path, caplog):
    state = {key: torch.ones(shape).to(torch.float8_e4m3fn) for key, shape in wan(5120, 7).items()}
    save_file(state, path := tmp_path / "my wan.safetensors")
    [notice] = quantloader.inspect(path, device="cpu").warnings
    assert quantloader.load_state_dict(path).keys() == state.keys()
    assert "published Wan of its width has at least 40" in notice.message and notice.message in caplog.text
