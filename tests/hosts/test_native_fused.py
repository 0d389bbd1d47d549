"""The activation that ComfyUI fuses into an MLP's second layer stays fused, and skips no other pack's code."""

import copy

import comfy.ldm.wan.model
import comfy.ops
import comfy.sd
import pytest
import torch
import torch.nn.functional as F
from comfy_api.torch_helpers import set_torch_compile_wrapper

from quantloader.hosts.comfyui import fused
from support import models, newer_host, reference
from support.emulator import RTX_30, emulate
from support.integer_layers import HOST_WRITERS
from support.native import STEPS, load_pair, sample, with_lora
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

FFN = "diffusion_model.blocks.0.ffn"
FUSED, UNFUSED = ["gelu_tanh"] * STEPS, []


@pytest.fixture
def vendor():
    """An RTX 30, on which Wan's 32 tokens count as long."""
    with emulate(RTX_30, triton=False, length_limits=(4, 16)) as emulated:
        yield emulated


@pytest.fixture(params=[HOST_WRITERS["int8-convrot"], reference.comfy_fp8], ids=["int8", "fp8"])
def job(request, tmp_path, vendor, like_a_prompt):
    """A Wan whose MLP is quantized and has a LoRA, and its twin."""
    layers = ["blocks.0.ffn.0", "blocks.0.ffn.2"]
    ours, twin, state = load_pair(tmp_path, models.wan(blocks=1), [request.param], layers)
    lora = models.lora(state, 0.5, layers=layers)
    ours, twin = with_lora(ours, lora), with_lora(twin, lora)
    sample(ours)  # The first use has its checks.
    return ours, twin


@pytest.fixture
def check(vendor):
    def check(model, expected, expected_activations):
        vendor.calls.clear()
        vendor.fused_activations.clear()
        assert relative_error(sample(model), expected) < 0.01
        assert (vendor.calls, vendor.fused_activations) == (["int8"] * 2 * STEPS, expected_activations)

    return check


@pytest.mark.parametrize("is_newer", [False, True])
def test_it_stays_fused_under_a_lora_in_clones_and_copies(job, check, vendor, monkeypatch, is_newer):
    ours, twin = job
    expected = sample(twin)
    if is_newer:
        newer_host.install(monkeypatch)
    for model in (ours, ours.clone(), ours.clone(force_deepcopy=True), ours.deepclone_multigpu()):
        check(model, expected, FUSED)
    copied, x = copy.deepcopy(ours.get_model_object(FFN)), torch.randn(1, 32, 128)
    vendor.fused_activations.clear()
    assert relative_error(copied(x), twin.get_model_object(FFN)(x)) < 0.03
    assert vendor.fused_activations == ["gelu_tanh"]


def test_it_stays_fused_in_one_compiled_graph(job, check):
    ours, twin = job
    torch._dynamo.reset()
    set_torch_compile_wrapper(ours, "eager", fullgraph=True, keys=["diffusion_model.blocks.0"])
    check(ours, sample(twin), FUSED)
    torch._dynamo.reset()


def test_no_global_or_class_of_comfyui_changes(job):
    ours, twin = job
    stock = comfy.ldm.wan.model.WanFeedForward
    assert type(twin.get_model_object(FFN)) is stock and isinstance(ours.get_model_object(FFN), stock)
    assert stock.forward.__globals__["comfy"].ops.linear_input_act.__module__ == "comfy.ops"


def test_other_packs_patches_come_first(job, check, monkeypatch):
    def with_relu(model):
        model, ffn = model.clone(), model.get_model_object(FFN)
        model.add_object_patch(f"{FFN}.forward", lambda x: ffn[2](ffn[0](x).relu()))
        return model

    def calling_comfyui(model):
        model, ffn = model.clone(), model.get_model_object(FFN)
        model.add_object_patch(f"{FFN}.forward", lambda x: comfy.ops.linear_input_act(ffn[2], ffn[0](x), "gelu_tanh"))
        return model

    def doubled(model):
        model, forward = model.clone(), model.get_model_object(f"{FFN}.2").forward
        model.add_object_patch(f"{FFN}.2.forward", lambda x: 2 * forward(x))
        return model

    ours, twin = job
    with monkeypatch.context() as context:
        context.setattr(comfy.ldm.wan.model.WanFeedForward, "forward", lambda self, x: self[2](self[0](x).tanh()))
        check(ours, sample(twin), UNFUSED)
    for patch in (with_relu, calling_comfyui, doubled):
        check(patch(ours), sample(patch(twin)), UNFUSED)
        check(ours, sample(twin), FUSED)


def test_a_bypass_lora_is_kept_where_another_pack_calls_comfyuis_fused_path(tmp_path):
    ours, twin, state = load_pair(tmp_path, models.wan(blocks=1), [HOST_WRITERS["int8"]])
    ffn, lora = ours.get_model_object(FFN), models.lora(state, 0.5, layers=["blocks.0.ffn.2"])
    ffn.forward = lambda x: comfy.ops.linear_input_act(ffn[2], ffn[0](x), "gelu_tanh")
    effects = [
        sample(comfy.sd.load_bypass_lora_for_models(model, None, lora, 1.0, 0)[0]) - sample(model)
        for model in (ours, twin)
    ]
    assert relative_error(*effects) < 0.05


def test_a_newer_hosts_residual_is_added(job):
    layer = job[0].get_model_object(f"{FFN}.2")
    x, residual, scale = torch.randn(1, 32, 256), torch.randn(1, 32, 128), torch.randn(128)
    y = fused.linear_input_act(layer, x, "gelu_tanh", residual=residual, residual_scale=scale)
    assert relative_error(y, residual + scale * layer(F.gelu(x, approximate="tanh"))) < 0.02
