"""What ComfyUI's loading code may do to a weight before it reaches a layer."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from quantloader import load_state_dict
from quantloader.hosts.comfyui.lazy_weights import EXPANDED, LazyWeight, expand_leftovers
from quantloader.loaders.corrections import Corrections
from quantloader.ops.tensor.layout import unwrap
from support.reference import quantize_state, relative_error, smoothed_nvfp4


@pytest.fixture
def lazy(tmp_path):
    quantized, twin = quantize_state({"a.weight": torch.randn(32, 64)}, [smoothed_nvfp4], ["a"])
    save_file(quantized, tmp_path / "a.safetensors")
    state = load_state_dict(tmp_path / "a.safetensors")
    stored, corrections = unwrap(state["a.weight"]), Corrections(state["a.pre_quant_scale"])
    return partial(LazyWeight, "a.safetensors", "a", stored, corrections), twin["a.weight"]


@pytest.mark.parametrize("assign", [False, True])
def test_a_module_that_is_not_ours_gets_the_values(lazy, assign):
    weight, value = lazy[0](), lazy[1]
    module = torch.nn.Linear(64, 32, bias=False).requires_grad_(False)
    module.load_state_dict({"weight": weight}, assign=assign)
    expand_leftovers(module)
    assert type(module.weight) is torch.nn.Parameter and relative_error(module.weight, value) < 1e-6
    assert weight.uses == {EXPANDED}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_splitting_and_fusing_see_the_values(lazy, mode):
    make, value = lazy
    with mode():
        weight = make()
        assert weight.shape == (32, 64) and not weight.uses
        fused = torch.empty_like(weight)
        fused.narrow(0, 0, 32)[:] = torch.cat(weight.chunk(2)[::-1])
    assert relative_error(fused, value.roll(16, 0)) < 1e-6
