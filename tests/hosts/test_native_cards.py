"""The main job on each card: a mixed Wan with a LoRA, in ComfyUI's sampler, with the card emulated."""

from collections import Counter

import pytest
import torch

from quantloader.ops.select import selector
from support import models, reference
from support.emulator import H100, RTX_30, RTX_40, RTX_50, emulate
from support.native import STEPS, load_pair, sample, with_lora
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LATENT = "1,16,2,12,12"  # 72 tokens, which count as long here, beside the text's 8.
SIZE_LIMITS = (4, 64)
WRITERS = {"fp8-tensor": reference.comfy_fp8, "nvfp4": reference.comfy_nvfp4, "fp8-block": reference.musubi_block}

# For FP8, NVFP4 and block-wise FP8 in turn: the route of the video's tokens, then that of the text's.
EXPECTED = {
    (RTX_30, True): "int8/int8 int8/int8 int8/int8",
    (RTX_30, False): "int8/int8 int8/int8 int8/int8",
    (RTX_40, True): "int8/fp8-scaled int8/int8 int8/fp8-triton",
    (RTX_40, False): "int8/fp8-scaled int8/int8 int8/int8",
    (RTX_50, True): "fp8-mx/fp8-mx nvfp4/nvfp4 int8/fp8-triton-mx",
    (RTX_50, False): "int8/fp8-scaled nvfp4/nvfp4 int8/int8",
    (H100, True): "fp8-rowwise/fp8-rowwise expanded-rowwise/expanded-rowwise fp8-triton/fp8-triton",
    (H100, False): "fp8-scaled/fp8-scaled expanded-rowwise/expanded-rowwise int8/int8",
}


def half_precision(model):
    model = model.clone()
    model.set_model_compute_dtype(torch.float16)
    model.force_cast_weights = False
    return model


@pytest.fixture
def wan(tmp_path, like_a_prompt):
    ours, twin, state = load_pair(tmp_path, models.wan(ffn=128, blocks=1), writers=list(WRITERS.values()))
    lora = models.lora(state, 0.23, rank=8)
    return half_precision(with_lora(ours, lora)), with_lora(twin, lora), twin


def calls_by_layer(model, run):
    found, hooks = {}, []
    for name, layer in model.model.diffusion_model.blocks[0].named_modules():
        if hasattr(layer, "side_branch"):

            def before(*_, name=name):
                found[name] = found.get(name, Counter())
                found[name].subtract(selector.call_totals() + selector.lora_calls)

            def after(*_, name=name):
                found[name].update(selector.call_totals() + selector.lora_calls)

            hooks += [layer.register_forward_pre_hook(before), layer.register_forward_hook(after)]
    result = run(model)
    for hook in hooks:
        hook.remove()
    return result, {name: +calls for name, calls in found.items()}


@pytest.mark.parametrize(("card", "triton"), EXPECTED, ids=str)
def test_each_layer_runs_on_its_route_with_its_lora_inside(wan, card, triton):
    ours, twin, twin_without_lora = wan
    truth, without_lora = sample(twin, latent=LATENT), sample(twin_without_lora, latent=LATENT)
    with emulate(card, triton=triton, windows=card != H100, length_limits=SIZE_LIMITS):
        latent, calls = calls_by_layer(ours, lambda model: sample(model, latent=LATENT))

    expected = dict(zip(WRITERS, (pair.split("/") for pair in EXPECTED[card, triton].split()), strict=True))
    assert len(calls) == 10
    for name, counted in calls.items():
        format = ours.model.diffusion_model.blocks[0].get_submodule(name).weight._params.scheme.variant
        is_text = name in ("cross_attn.k", "cross_attn.v")
        route = expected[format][is_text]
        way = "beside" if is_text else "folded" if route == "int8" else "appended"
        assert counted == {route: STEPS, way: STEPS}, (name, format)
    assert relative_error(latent, truth) < relative_error(without_lora, truth) / 2


@pytest.mark.parametrize("card", [RTX_40, RTX_50, H100], ids=str)
def test_a_seed_gives_the_same_latent_whether_or_not_comfyui_batches_its_prompts(wan, card, monkeypatch):
    ours, batches = wan[0], []
    # Torch's own 16-bit convolution rounds a batch differently in the last bit, and any later rounding amplifies that.
    convolution = ours.model.diffusion_model.patch_embedding
    whole = convolution.forward
    monkeypatch.setattr(convolution, "forward", lambda x: torch.cat([whole(each) for each in x.split(1)]))
    hook = ours.model.diffusion_model.blocks[0].register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))
    with emulate(card, triton=False, length_limits=(4, 100)):  # Two samples together would count as long.
        together = sample(ours, latent=LATENT, cfg=3.0)
        monkeypatch.setattr(ours.model, "memory_required", lambda shape, **_: 1e30 if shape[0] > 1 else 0)
        apart = sample(ours, latent=LATENT, cfg=3.0)
    hook.remove()
    assert batches == [2] * STEPS + [1] * 2 * STEPS
    assert relative_error(together, apart) < 1e-3
