"""Our MODEL under ComfyUI's dynamic VRAM patcher, which is the one that a GPU gets."""

import comfy.hooks
import comfy.model_management
import comfy.sd
import pytest
import torch

from quantloader.hosts.comfyui.linear import packed_layers
from support import dynamic_vram, models, reference
from support.dynamic_vram import AddressSpace
from support.native import STEPS, effect_error, load, load_pair, sample, with_lora
from support.reference import WRITERS, relative_error

LAYERS = 20
ONE_RUN = {"cpu": LAYERS * STEPS}
EVERY_FORMAT = (*WRITERS.values(), reference.smoothed_nvfp4)
BIAS_DIFF = {"diffusion_model.blocks.0.ffn.0.diff_b": torch.linspace(-0.1, 0.1, 256)}


@pytest.fixture
def dynamic(tmp_path, monkeypatch, like_a_prompt):
    """A function that gives our model under dynamic VRAM, its twin without, and the twin's state dict."""

    def pair(writers=EVERY_FORMAT, **options):
        _, twin, state = load_pair(tmp_path, writers=writers)
        dynamic_vram.install(monkeypatch)
        ours = load(tmp_path / "quantized.safetensors", **options)
        assert ours.is_dynamic() and not twin.is_dynamic()
        return ours, twin, state

    yield pair
    comfy.model_management.unload_all_models()


@pytest.mark.parametrize("budget", [float("inf"), 150_000, 0])
def test_layers_keep_scales_loras_and_kernels_through_eviction(dynamic, monkeypatch, kernel_calls, budget):
    ours, twin, state = dynamic()
    monkeypatch.setattr(AddressSpace, "budget", budget)
    loras = [{}, models.lora(state, 0.05), models.lora(state, 0.05, seed=2) | BIAS_DIFF, {}]
    for lora, expected in [(lora, sample(with_lora(twin, lora))) for lora in loras] * 2:
        patched = with_lora(ours, lora)
        assert relative_error(sample(patched), expected) < 1e-5
        assert kernel_calls() == ONE_RUN
        patched.partially_unload(patched.offload_device, 100_000)
    assert {hasattr(layer, "_v") for layer in packed_layers(ours.model).values()} == {True, False}


def test_a_new_strength_sends_nothing_and_unloading_frees_everything(dynamic):
    ours, twin, state = dynamic()
    lora = models.lora(state, 0.05)
    expected, first = sample(with_lora(twin, lora, 0.5)), with_lora(ours, lora)
    sample(first)
    sent, second = AddressSpace.transfers, with_lora(ours, lora, 0.5)
    assert relative_error(sample(second), expected) < 1e-5
    assert AddressSpace.transfers == sent > 0
    with torch.inference_mode(False):  # As Unload Models runs.
        comfy.model_management.unload_all_models()
    assert second.loaded_size() == 0
    assert relative_error(sample(second), expected) < 1e-5


def test_merge_mode_keeps_the_kernel_and_is_undone(dynamic, kernel_calls):
    ours, twin, state = dynamic([reference.comfy_fp8, reference.musubi_block], lora_mode="merge")
    plain = sample(ours)
    assert effect_error(ours, twin, lambda model: with_lora(model, models.lora(state, 0.5))) < 0.3
    assert kernel_calls() == {"cpu": 3 * LAYERS * STEPS}
    assert torch.equal(sample(ours), plain)


def test_hooks_run_on_the_non_dynamic_delegate(dynamic, kernel_calls):
    ours, twin, state = dynamic()

    def hooked(model):
        hooks = comfy.hooks.create_hook_lora(models.lora(state, 0.05, seed=2) | BIAS_DIFF, 1.0, 0)
        return sample(with_lora(model, models.lora(state, 0.05)), hooks=hooks)

    assert relative_error(hooked(ours), hooked(twin)) < 1e-5
    assert kernel_calls() == ONE_RUN
    assert relative_error(sample(ours), sample(twin)) < 1e-5


def test_another_compute_dtype_with_a_bias_patch_on_a_rewritten_layer(dynamic):
    ours, twin, _ = dynamic()
    lora = BIAS_DIFF | {"diffusion_model.blocks.0.ffn.0.diff": torch.full((256, 128), 0.01)}
    ours.set_model_compute_dtype(torch.bfloat16)
    assert relative_error(sample(with_lora(ours, lora)), sample(with_lora(twin, lora))) < 0.05


def test_saving_includes_the_lora(dynamic, tmp_path):
    ours, twin, state = dynamic([reference.comfy_fp8])
    lora = models.lora(state, 0.5) | BIAS_DIFF
    base, expected = sample(twin), sample(with_lora(twin, lora))
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), with_lora(ours, lora))
    assert relative_error(sample(load(tmp_path / "saved.safetensors")) - base, expected - base) < 0.3
