"""Our MODEL in the hands of nodes and packs that do more than sample it."""

import gc
import random
import weakref

import comfy.hooks
import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_lora_extract import LORAType, calc_lora_model
from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSubtract

from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from support import dynamic_vram, models, reference
from support.native import STEPS, effect_error, load, load_pair, sample, with_lora
from support.reference import MIXED, block_layers, relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = 20


@pytest.fixture
def pair(tmp_path, like_a_prompt):
    return load_pair(tmp_path, writers=(*MIXED, reference.smoothed_nvfp4))


@pytest.mark.parametrize("budget", [1e9, 0.1])
@pytest.mark.parametrize("kind", list(LORAType))
def test_extracting_a_lora_from_a_subtraction(pair, little_vram, budget, kind):
    ours, twin, state = pair
    lora = models.lora(state, 0.05)
    little_vram(budget)

    def extracted(model):
        (difference,) = ModelSubtract().merge(with_lora(model, lora), model, 1.0)
        tensors = calc_lora_model(difference, 4, "diffusion_model.blocks.", "", {}, kind)
        names = [name.removeprefix("blocks.") for name in block_layers(state)]
        if kind is LORAType.FULL_DIFF:
            return [tensors[f"{name}.diff"].float() for name in names]
        return [
            tensors[f"{name}.lora_up.weight"].float() @ tensors[f"{name}.lora_down.weight"].float() for name in names
        ]

    assert max(map(relative_error, extracted(ours), extracted(twin))) < 0.1


def test_merging_two_models_saving_and_reloading(tmp_path_factory):
    writers = [reference.comfy_fp8, reference.musubi_block]
    first, second = (load_pair(tmp_path_factory.mktemp("part"), models.wan(seed=seed), writers) for seed in (0, 5))
    ours, twin = (ModelMergeSimple().merge(first[index], second[index], 0.5)[0] for index in (0, 1))
    path = tmp_path_factory.mktemp("merged") / "merged.safetensors"
    comfy.sd.save_checkpoint(str(path), ours)
    assert relative_error(sample(load(path)), sample(twin)) < 0.03
    assert relative_error(sample(first[1]), sample(twin)) > 0.3


def test_a_merge_after_a_cancelled_run_has_the_lora_once(pair):
    ours, twin, state = pair
    lora = models.lora(state, 0.2)
    patched = with_lora(ours, lora)

    def cancel(*_):
        raise comfy.model_management.InterruptProcessingException

    head = ours.model.diffusion_model.head
    with head.register_forward_pre_hook(cancel), pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(patched)
    merged, expected = (ModelMergeSimple().merge(twin, each, 0.5)[0] for each in (patched, with_lora(twin, lora)))
    assert relative_error(sample(merged), sample(expected)) < 1e-4


def test_a_model_that_leaves_the_cache_is_freed_without_the_garbage_collector(tmp_path):
    ours, _, state = load_pair(tmp_path)
    patched = with_lora(ours, models.lora(state))
    sample(patched)
    gc.collect()
    layer = weakref.ref(ours.model.diffusion_model.blocks[0].self_attn.q)
    del ours, patched
    assert layer() is None


def test_a_hook_lora_on_an_unquantized_layer(pair):
    ours, twin, state = pair
    lora = models.lora(state, 0.05, layers=["head.head", "blocks.0.ffn.0"])

    def hooked(model):
        return sample(model, hooks=comfy.hooks.create_hook_lora(lora, 1.0, 0), cfg=2.0)

    plain = sample(ours)
    assert relative_error(hooked(ours), hooked(twin)) < 1e-5
    assert torch.equal(sample(ours), plain)


def test_a_flux_control_lora_widens_a_quantized_input_layer(tmp_path):
    state = models.flux()
    ours, twin, state = load_pair(tmp_path, state, [reference.comfy_fp8], ["img_in", *block_layers(state)])
    wide = models.lora({"img_in.weight": torch.ones(128, 128) / 8}, 0.5, layers=["img_in"])
    control = wide | {"diffusion_model.img_in.reshape_weight": torch.tensor([128, 128])}
    inputs = {"text": 64, "pooled": 64, "latent": "1,16,8,8"}
    for lora in (control, models.lora(state, layers=["img_in"]), control):
        assert effect_error(ours, twin, lambda model, lora=lora: with_lora(model, lora), **inputs) < 0.01
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), with_lora(ours, control))
    saved = comfy.sd.load_diffusion_model(str(tmp_path / "saved.safetensors"))
    assert relative_error(sample(saved, **inputs), sample(with_lora(twin, control), **inputs)) < 1e-4


def test_the_stock_bypass_lora(pair, kernel_calls):
    ours, twin, state = pair

    def bypass(model):
        return comfy.sd.load_bypass_lora_for_models(model, None, models.lora(state), 1.0, 0)[0]

    assert effect_error(ours, twin, bypass) < 0.01
    assert kernel_calls() == {"cpu": 2 * LAYERS * STEPS}


def test_a_patcher_that_another_pack_built_gets_no_lora_of_ours(pair):
    ours, twin, state = pair
    patched = with_lora(ours, models.lora(state, 0.05))
    expected = sample(patched)
    theirs = ModelPatcher(ours.model, ours.load_device, ours.offload_device)
    assert relative_error(sample(theirs), sample(twin)) < 1e-5
    assert torch.equal(sample(patched), expected)


def test_the_report_says_when_such_a_patcher_merges_its_own_loras(tmp_path):
    ours, _, state = load_pair(tmp_path, writers=[reference.comfy_fp8])
    report = latest_report(str(tmp_path / "quantized.safetensors"), Options())
    sample(with_lora(ours, models.lora(state)))
    assert not report.warnings
    sample(with_lora(ModelPatcher(ours.model, ours.load_device, ours.offload_device), models.lora(state)))
    assert ["merge the LoRAs into the quantized weights" in each.message for each in report.warnings] == [True]


@pytest.mark.parametrize("budget", [1e9, 0.1])
def test_a_clone_of_another_packs_class_keeps_the_side_branch(tmp_path, little_vram, kernel_calls, budget):
    ours, twin, state = load_pair(tmp_path, writers=[reference.comfy_fp8])
    lora = models.lora(state, 0.5)
    base, expected = sample(twin), sample(with_lora(twin, lora))
    patched = with_lora(ours, lora)
    theirs = patched.clone()
    theirs.__class__ = type("TheirPatcher", (ModelPatcher,), {})
    for model, vram in ((patched, budget), (theirs, 1e9), (patched, 1e9)):
        little_vram(vram)
        assert relative_error(sample(model) - base, expected - base) < 1e-3
        assert kernel_calls() == {"cpu": LAYERS * STEPS}


def test_a_pack_that_patches_weights_one_by_one_applies_a_lora_once(pair):
    ours, twin, state = pair
    lora = models.lora(state, 0.05)
    patched = with_lora(ours, lora)
    for key in patched.patches:
        patched.patch_weight_to_device(key, patched.load_device)
    assert relative_error(sample(patched), sample(with_lora(twin, lora))) < 1e-5


def test_a_refused_lora_leaves_nothing_on_the_device(pair):
    ours, twin, state = pair
    wrong = models.lora(models.wan(dim=256), layers=["blocks.1.ffn.2"])
    patched = with_lora(with_lora(ours, models.lora(state)), wrong)
    with pytest.raises(ValueError, match="does not fit"):
        sample(patched)
    assert patched.loaded_size() == 0  # ComfyUI has not listed it as loaded, and so would never unload it.
    assert relative_error(sample(ours), sample(twin)) < 1e-5


@pytest.mark.parametrize("dynamic", [False, True])
def test_loras_hooks_offloading_and_unloading_in_any_order(tmp_path, monkeypatch, little_vram, kernel_calls, dynamic):
    _, twin, state = load_pair(tmp_path, writers=(*MIXED, reference.smoothed_nvfp4))
    floats = models.lora(state, 0.05, layers=["head.head"]) | {"diffusion_model.blocks.0.ffn.0.diff_b": torch.ones(256)}
    loras = [{}, models.lora(state, 0.05), models.lora(state, 0.05, seed=2) | floats]

    def run(model, hooked):
        hooks = comfy.hooks.create_hook_lora(models.lora(state, 0.05, seed=3), 1.0, 0) if hooked else None
        return sample(model, hooks=hooks)

    expected = [[run(with_lora(twin, lora), hooked) for hooked in (False, True)] for lora in loras]
    if dynamic:
        dynamic_vram.install(monkeypatch)
    ours = load(tmp_path / "quantized.safetensors")
    clones, choose = [with_lora(ours, lora) for lora in loras], random.Random(0).choice
    for _ in range(20):
        index, hooked = choose(range(3)), choose([0, 0, 1])
        little_vram(choose([0.1, 300_000, 2_500_000, 1e9]))
        assert relative_error(run(clones[index], hooked), expected[index][hooked]) < 1e-5
        assert kernel_calls() == {"cpu": LAYERS * STEPS}
        if choose([False, False, True]):
            with torch.inference_mode(False):  # As Unload Models runs.
                comfy.model_management.unload_all_models()
    comfy.model_management.unload_all_models()
