"""What ComfyUI's loading code may do to a weight before it reaches a layer."""

import pytest
import torch
from safetensors.torch import save_file

from quantloader import load_state_dict
from quantloader.hosts.lazy_weights import Delivery, Pending, unpack_leftovers
from quantloader.ops.tensor.layout import unwrap
from support.reference import quantize_state, relative_error, smoothed_nvfp4


@pytest.fixture
def pending(tmp_path):
    quantized, twin = quantize_state({"a.weight": torch.randn(32, 64)}, [smoothed_nvfp4], ["a"])
    save_file(quantized, tmp_path / "a.safetensors")
    state = load_state_dict(tmp_path / "a.safetensors")
    return Pending(Delivery("a.safetensors", "a", unwrap(state["a.weight"]), state["a.pre_quant_scale"])), twin[
        "a.weight"
    ]


@pytest.mark.parametrize("assign", [False, True])
def test_a_module_that_is_not_ours_gets_the_values(pending, assign):
    weight, value = pending
    module = torch.nn.Linear(64, 32, bias=False).requires_grad_(False)
    module.load_state_dict({"weight": weight}, assign=assign)
    unpack_leftovers(module)
    assert type(module.weight) is torch.nn.Parameter and relative_error(module.weight, value) < 1e-6
    assert weight.delivery.unpacked


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_splitting_and_fusing_see_the_values(pending, mode):
    delivery, value = pending[0].delivery, pending[1]
    with mode():
        weight = Pending(delivery)
        assert weight.shape == (32, 64) and not delivery.unpacked
        fused = torch.empty_like(weight)
        fused.narrow(0, 0, 32)[:] = torch.cat(weight.chunk(2)[::-1])
    assert relative_error(fused, value.roll(16, 0)) < 1e-6
