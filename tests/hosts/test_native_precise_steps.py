"""`precise_steps` under ComfyUI's own samplers."""

from contextlib import contextmanager

import comfy.model_sampling
import comfy.samplers
import nodes
import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from torch._dynamo.utils import counters

from quantloader.hosts.comfyui.precise_steps import place_in_schedule
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from quantloader.nodes.loaders import CheckpointLoader, ModelLoader
from quantloader.ops.select import selector
from support import models, reference
from support.emulator import emulate
from support.native import TEXT, load_pair
from support.probe_nodes import ProbeInputs

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = ["blocks.0.self_attn.q", "blocks.0.self_attn.o"]


def model(folder, **options):
    return load_pair(folder, models.wan(blocks=1), [reference.comfy_nvfp4], LAYERS, **options)[0]


def sample_part(patcher, steps, start=0, end=10000, scheduler="simple"):
    conditioning, latent = ProbeInputs().make(TEXT, 0, "1,16,2,8,8")
    settings = ("enable", 1, steps, 1.0, "euler", scheduler, conditioning, conditioning, latent, start, end, "enable")
    nodes.KSamplerAdvanced().sample(patcher, *settings)


@pytest.fixture
def precise_calls(monkeypatch):
    """For each call of the model, whether it was precise."""
    calls, enter = [], selector.precise_inputs

    @contextmanager
    def noting(is_precise):
        calls.append(is_precise)
        with enter(is_precise):
            yield

    monkeypatch.setattr(selector, "precise_inputs", noting)
    return calls


@pytest.mark.parametrize("scheduler", ["simple", "beta"])
@pytest.mark.parametrize(("share", "count"), [(0.0, 0), (0.3, 3), (0.75, 7), (1.0, 10)])
def test_two_samplers_count_as_one_schedule(tmp_path, precise_calls, share, count, scheduler):
    ours = model(tmp_path, precise_steps=share).clone()
    sample_part(ours, 10, end=5, scheduler=scheduler)
    sample_part(ours, 10, start=5, scheduler=scheduler)
    assert precise_calls == [step < count for step in range(10)]


@pytest.mark.parametrize(("options", "expected"), [({}, 0), ({"precise_steps": 0.25}, 1)])
def test_the_default_does_not_slow_four_steps_and_a_quarter_spares_one(tmp_path, precise_calls, options, expected):
    ours = model(tmp_path, **options)
    runs = [(scheduler, [(0, 4)]) for scheduler in ("simple", "normal", "beta", "karras", "linear_quadratic")]
    runs += [(scheduler, [(0, 2), (2, 4)]) for scheduler in ("simple", "beta")]
    for scheduler, parts in runs:
        precise_calls.clear()
        for start, end in parts:
            sample_part(ours, 4, start, end, scheduler)
        assert precise_calls == [step < expected for step in range(4)], (scheduler, parts)


@pytest.mark.parametrize("shift", [1.0, 8.0])
@pytest.mark.parametrize(("start", "end"), [(0, 20), (0, 10), (10, 20), (3, 7)])
def test_sigmas_are_placed_by_their_noise_level(shift, start, end):
    sampling = comfy.model_sampling.ModelSamplingDiscreteFlow()
    sampling.set_parameters(shift)
    sigmas = comfy.samplers.calculate_sigmas(sampling, "simple", 20)[start : end + 1]
    assert place_in_schedule(sigmas, sampling.percent_to_sigma) == (start, 20)


def test_first_steps_leave_the_4_bit_kernel_with_no_recompilation_and_the_report_says_so(tmp_path, kernel_calls):
    torch._dynamo.reset()
    counters.clear()
    ours = model(tmp_path, precise_steps=0.5).clone()
    set_torch_compile_wrapper(ours, "aot_eager", fullgraph=True, keys=["diffusion_model.blocks.0"])
    with emulate((12, 0), triton=False):
        sample_part(ours, 5)
        calls = kernel_calls()
        report = latest_report(str(tmp_path / "quantized.safetensors"), Options(precise_steps=0.5))
    assert (calls["nvfp4"], calls.total()) == (3 * len(LAYERS), 5 * len(LAYERS))
    assert counters["stats"]["unique_graphs"] == 1
    assert report.groups[0].kernel == "NVFP4 GEMM, 2 of 5 steps precise"
    torch._dynamo.reset()


@pytest.mark.parametrize("loader", [ModelLoader, CheckpointLoader])
def test_the_widget_comes_after_those_that_saved_workflows_have(loader):
    names = [each.id for each in loader.define_schema().inputs]
    assert names[1:7] == ["matmul", "activations", "lora_mode", "dialect", "quantize", "precise_steps"]


@pytest.mark.parametrize("share", [-0.1, 4, "0.2", True, float("nan")])
def test_only_a_share_is_taken(share):
    with pytest.raises(ValueError, match="precise_steps must be a share"):
        Options(precise_steps=share)
