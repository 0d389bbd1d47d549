"""torch.compile in native graphs: no break in our layers, and the kernel and the LoRA kept."""

import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_torch_compile import TorchCompileModel
from torch._dynamo.utils import counters

from support import models, reference
from support.lora_kinds import lora_file
from support.native import STEPS, load_pair, sample, with_lora
from support.reference import MIXED, relative_error

LATENTS = ("1,16,2,8,8", "1,16,3,8,12")
ONE_RUN = {"cpu": 10 * STEPS}


@pytest.fixture
def pair(tmp_path, like_a_prompt):
    torch._dynamo.reset()
    counters.clear()
    yield load_pair(tmp_path, models.wan(blocks=1), (*MIXED, reference.smoothed_nvfp4))
    torch._dynamo.reset()


@pytest.mark.parametrize("offloaded", [pytest.param(False, marks=pytest.mark.release), True])
def test_blocks_compile_with_fullgraph(pair, kernel_calls, little_vram, offloaded):
    ours, twin, state = pair
    lora = models.lora(state, 0.05)
    compiled = ours.clone()
    set_torch_compile_wrapper(compiled, "aot_eager", fullgraph=True, dynamic=True, keys=["diffusion_model.blocks.0"])
    if offloaded:
        little_vram(0.1)
    for latent, strength in zip(LATENTS, (1.0, 0.5), strict=True):
        expected = sample(with_lora(twin, lora, strength), latent=latent)
        assert relative_error(sample(with_lora(compiled, lora, strength), latent=latent), expected) < 1e-5
        assert kernel_calls() == ONE_RUN
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.release
def test_lokr_and_dora_compile_once_for_all_sizes_and_strengths(pair, kernel_calls):
    ours, twin, state = pair
    loras = [lora_file(kind, state) for kind in ("LoKr", "DoRA", "DoRA by columns", "LoKr of factors")]
    compiled = ours.clone()
    set_torch_compile_wrapper(compiled, "aot_eager", fullgraph=True, dynamic=True, keys=["diffusion_model.blocks.0"])
    # No count of tokens equals a factor's size, or torch would take the two for one.
    for latent, strength in (("1,16,3,10,14", 1.0), ("1,16,3,8,12", 0.5)):
        models_now = compiled, twin
        for lora in loras:
            models_now = [with_lora(model, lora, strength) for model in models_now]
        assert relative_error(*(sample(model, latent=latent) for model in models_now)) < 1e-5
        assert kernel_calls() == ONE_RUN
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.release)])
def test_the_stock_compile_node(pair, kernel_calls, backend):
    ours, twin, state = pair
    lora = models.lora(state, 0.05)
    (compiled,) = TorchCompileModel.execute(with_lora(ours, lora), backend).result
    for latent in LATENTS:
        assert relative_error(sample(compiled, latent=latent), sample(with_lora(twin, lora), latent=latent)) < 1e-4
        assert kernel_calls() == ONE_RUN
    assert counters["stats"]["unique_graphs"] > 0 and not counters["graph_break"]


@pytest.mark.release
def test_a_compiled_model_follows_changes_of_lora(pair):
    ours, twin, state = pair
    (compiled,) = TorchCompileModel.execute(ours, "eager").result
    for lora in ({}, models.lora(state, 0.1), models.lora(state, 0.1, seed=3), {}):
        assert relative_error(sample(with_lora(compiled, lora)), sample(with_lora(twin, lora))) < 1e-5
