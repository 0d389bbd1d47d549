"""LoKr, LoHa and DoRA beside the kernel. The truth is ComfyUI's own arithmetic on the float twin."""

import random

import comfy.hooks
import comfy.lora
import comfy.model_management
import pytest
import torch
import torch.nn.functional as F

from quantloader.hosts.comfyui.linear import packed_layers
from quantloader.hosts.comfyui.patches import attach
from quantloader.hosts.layer import PackedLayer
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from quantloader.ops.lora import stack
from support import models, reference
from support.lora_kinds import ON_THE_KERNEL, lora_file
from support.native import STEPS, effect_error, load_pair, sample, with_lora
from support.reference import MIXED, relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = 10
ONE_RUN = {"cpu": LAYERS * STEPS}
CPU = torch.device("cpu")


@pytest.fixture
def pair(tmp_path, like_a_prompt):
    return load_pair(tmp_path, models.wan(blocks=1), (*MIXED, reference.smoothed_nvfp4))


def report(folder):
    return latest_report(str(folder / "quantized.safetensors"), Options())


@pytest.mark.parametrize("kind", ON_THE_KERNEL)
def test_each_kind_keeps_the_kernel(pair, tmp_path, kernel_calls, kind):
    ours, twin, state = pair
    lora = lora_file(kind, state)
    assert effect_error(ours, twin, lambda model: with_lora(model, lora, 0.8)) < 1e-4
    assert kernel_calls() == {"cpu": 2 * LAYERS * STEPS}
    patched = with_lora(ours, lora)
    sample(patched)
    name = "DoRA" if "DoRA" in kind else kind.split()[0]
    assert report(tmp_path).loras == {"side branch" if name == "LoRA" else f"side branch ({name})": LAYERS}
    assert patched.loaded_size() == patched.model_size() > ours.model_size()


def test_a_stack_of_kinds_offloaded_and_under_hooks(pair, kernel_calls, little_vram):
    ours, twin, state = pair

    def run(model):
        for seed, kind in enumerate(["LoKr", "DoRA", "LoRA", "DoRA by columns", "LoHa"]):
            model = with_lora(model, lora_file(kind, state, seed=seed), 0.7)
        hooks, others = (comfy.hooks.create_hook_lora(lora_file(kind, state), 0.9, 0) for kind in ("LoKr", "DoRA"))
        return sample(model, hooks=hooks, negative_hooks=others, cfg=2.0)

    expected = run(twin)
    little_vram(0.1)
    assert relative_error(run(ours), expected) < 1e-5
    assert kernel_calls() == {"cpu": 2 * LAYERS * STEPS}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_stack_of_kinds_in_16_bits(pair, kernel_calls, dtype):
    ours, twin, state = pair
    plain = sample(twin)
    for seed, kind in enumerate(["LoKr with DoRA", "LoRA", "LoHa with DoRA by columns", "LoKr of factors"]):
        ours, twin = (with_lora(model, lora_file(kind, state, seed=seed), 2.0) for model in (ours, twin))
    ours.set_model_compute_dtype(dtype)
    assert relative_error(sample(ours) - plain, sample(twin) - plain) < 10 * torch.finfo(dtype).eps
    assert kernel_calls() == ONE_RUN


@pytest.mark.parametrize("kind", ["LoHa of high rank", "full-size diff"])
def test_what_still_leaves_the_kernel_is_right_and_reported(pair, tmp_path, kernel_calls, caplog, kind):
    ours, twin, state = pair
    names = ["blocks.0.self_attn.v", "blocks.0.self_attn.o"]  # The second has a pre_quant_scale.

    def patch(model):
        return with_lora(with_lora(model, models.lora(state)), lora_file(kind, state, names), 0.7)

    assert effect_error(ours, twin, patch) < 1e-4
    kernel_calls()
    sample(patch(ours))
    assert kernel_calls() == {"cpu": (LAYERS - 2) * STEPS}
    assert [layer.name for layer in report(tmp_path).layers if layer.fallback] == names
    assert report(tmp_path).loras == {"side branch": LAYERS - 2, f"patched on the fly ({kind})": 2}
    assert f"2 layers left their fast kernel to be patched on the fly ({kind})" in caplog.text


@pytest.mark.parametrize("kind", ["LoKr", "LoHa", "DoRA"])
def test_another_models_file_is_refused_for_every_kind(pair, kind):
    with pytest.raises(ValueError, match=r"A LoRA does not fit layer .*another model"):
        sample(with_lora(pair[0], lora_file(kind, models.wan(dim=256))))


def test_a_new_strength_moves_no_factor_and_the_same_dora_is_not_worked_out_again(pair):
    ours, _, state = pair

    def stacks(lora, strength):
        comfy.model_management.load_models_gpu([patched := with_lora(ours, lora, strength)])
        return [layer.stack for layer in packed_layers(patched.model).values()]

    lokr, dora = lora_file("LoKr", state), lora_file("DoRA", state)
    assert stacks(lokr, 1.0) == stacks(lokr, 0.5)
    assert stacks(dora, 1.0) == stacks(dora, 1.0) != stacks(dora, 0.5)


class Layer(PackedLayer):
    pre_quant_scale = None


def patch_of(kind, shape, strength, offset=None, seed=0):
    lora = lora_file(kind, {"w.weight": torch.empty(shape)}, ["w"], seed, prefix="")
    return strength, comfy.lora.load_lora(lora, {"w": "w"})["w"], 1.0, offset, None


def layer_with(patches, weight, dtype=torch.float32):
    layer = Layer()
    attach(layer, "w", patches, tuple(weight.shape), CPU, dtype, weight)
    return layer


def test_any_kinds_in_any_order_on_any_slices(monkeypatch):
    monkeypatch.setattr(stack, "_CHUNK_VALUES", 4 * 96)
    choose, generator, kept = random.Random(0).choice, torch.Generator().manual_seed(0), 0
    for case in range(150):
        weight, bias, x = (torch.randn(*shape, generator=generator) / 8 for shape in ((96, 64), (96,), (2, 5, 64)))
        patches = []
        for seed in range(choose([1, 2, 3, 5])):
            shape, offset = choose([((96, 64), None)] * 4 + [((32, 64), (0, 32, 32)), ((96, 32), (1, 16, 32))])
            patches.append(
                patch_of(choose(list(ON_THE_KERNEL)), shape, choose([1.0, 0.6, -0.5, 2.0, 0.0]), offset, seed)
            )
        layer = layer_with(patches, weight)
        expected = F.linear(x, comfy.lora.calculate_weight(patches, weight.clone(), "w"), bias)
        assert relative_error(layer.run(x, weight, bias), expected) < 1e-4, case
        assert layer.left_kernel == ("DoRA across part of a fused layer" in layer.lora_note)
        kept += not layer.left_kernel
    assert kept > 100


@pytest.mark.parametrize("kind", ["LoKr", "LoKr of factors", "LoHa", "LoHa of high rank", "DoRA"])
def test_scheduled_strengths(kind):
    weight, x, strengths = torch.randn(1024, 1024) / 32, torch.randn(3, 1024), [1.0, 0.0, -0.5]
    layer = layer_with([patch_of(kind, (1024, 1024), strengths)], weight)
    assert layer.left_kernel == (kind == "DoRA")  # Its gains would be others at every step.
    for step, strength in enumerate([*strengths, strengths[-1]]):
        layer.go_to_step(step)
        expected = comfy.lora.calculate_weight([patch_of(kind, (1024, 1024), strength)], weight.clone(), "w")
        assert relative_error(layer.run(x, weight, None, torch.tensor(step)), F.linear(x, expected)) < 1e-5


def test_a_loha_of_small_factors_survives_fp16():
    strength, adapter, *rest = patch_of("LoHa", (64, 64), 1e9)
    adapter.weights = tuple(part / 1000 if torch.is_tensor(part) else part for part in adapter.weights)
    weight, x, patches = torch.zeros(64, 64), torch.randn(3, 64), [(strength, adapter, *rest)]
    result = layer_with(patches, weight, torch.float16).run(x.half() * 1000, weight.half(), None)
    assert relative_error(result / 1000, F.linear(x, comfy.lora.calculate_weight(patches, weight, "w"))) < 0.01
