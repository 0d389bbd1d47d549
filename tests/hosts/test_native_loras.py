"""LoRAs and other patches through ComfyUI's own functions. The truth is their effect on the float twin."""

import operator
from functools import partial

import comfy.hooks
import comfy.model_management
import comfy.sd
import comfy.utils
import pytest
import torch
from comfy.patcher_extension import CallbacksMP
from comfy_extras.nodes_model_merging import ModelMergeSimple
from torch.utils._python_dispatch import TorchDispatchMode

from quantloader.hosts.comfyui.lazy_weights import LazyWeight
from quantloader.hosts.comfyui.linear import packed_layers
from quantloader.hosts.comfyui.patcher import SideBranchPatcher
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.corrections import Corrections
from quantloader.loaders.options import Options
from quantloader.ops.tensor.layout import unwrap
from support import dynamic_vram, models, reference
from support.native import STEPS, effect_error, load, load_pair, sample, with_lora
from support.reference import MIXED, WRITERS, block_layers, relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = 20
ONE_RUN = {"cpu": LAYERS * STEPS}
SMOOTHED_MIX = (*MIXED, reference.smoothed_nvfp4)


@pytest.fixture
def pair(tmp_path, like_a_prompt):
    return load_pair(tmp_path, writers=SMOOTHED_MIX)


def report(folder, **options):
    return latest_report(str(folder / "quantized.safetensors"), Options(**options))


def stored(model):
    return {key: value.view(-1).view(torch.uint8).clone() for key, value in model.model.state_dict().items()}


def branches(model):
    return [layer.side_branch for layer in packed_layers(model.model).values()]


def noise(*shape, size=0.05, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape))) * size


def bias_and_norm_diffs(state):
    diffs = {f"diffusion_model.{name}.diff_b": noise(len(state[f"{name}.bias"])) for name in block_layers(state)}
    return diffs | {"diffusion_model.blocks.0.self_attn.norm_q.diff": noise(128, size=0.3)}


@pytest.mark.parametrize("writer", [*WRITERS.values(), reference.smoothed_nvfp4], ids=[*WRITERS, "pre_quant_scale"])
def test_the_effect_is_the_twins_in_every_format(tmp_path, kernel_calls, writer):
    ours, twin, state = load_pair(tmp_path, writers=[writer])
    for share in (0.001, 0.01, 0.05):
        assert effect_error(ours, twin, lambda model, s=share: with_lora(model, models.lora(state, s))) < 0.01
        assert kernel_calls() == {"cpu": 2 * LAYERS * STEPS}


def test_loras_stack_into_one_branch(pair, tmp_path):
    ours, twin, state = pair

    def stack(model):
        model = with_lora(model, models.lora(state, rank=4, alpha=1, seed=1), 0.8)
        model = with_lora(model, models.lora(state, rank=2, seed=2), -1.5)
        return with_lora(model, models.lora(state, 0.5, rank=1, seed=3), 0.0)

    assert effect_error(ours, twin, stack) < 0.01
    sample(stack(ours))
    assert {int(branch.down.any(0).sum()) for branch in branches(ours)} == {7}
    assert report(tmp_path).loras == {"side branch": LAYERS}


def test_bias_norm_and_unquantized_layers_are_patched_too(pair, kernel_calls):
    ours, twin, state = pair
    lora = bias_and_norm_diffs(state) | models.lora(state, layers=["head.head", "time_projection.1"])
    assert effect_error(ours, twin, lambda model: with_lora(model, lora)) < 0.01
    assert kernel_calls() == {"cpu": 2 * LAYERS * STEPS}


def test_a_lora_on_slices_of_a_fused_qkv(tmp_path, kernel_calls):
    ours, twin, state = load_pair(tmp_path, models.flux())
    lora = {}
    for seed, name in enumerate(["transformer_blocks.0.attn.to_v", "transformer_blocks.0.attn.to_k"]):
        lora[f"transformer.{name}.lora_A.weight"] = noise(4, 128, seed=seed)
        lora[f"transformer.{name}.lora_B.weight"] = noise(128, 4, seed=seed + 5)
    inputs = {"text": 64, "pooled": 64, "latent": "1,16,8,8"}
    assert effect_error(ours, twin, lambda model: with_lora(model, lora), **inputs) < 0.01
    assert kernel_calls() == {"cpu": 2 * len(block_layers(state)) * STEPS}


def test_model_merges_work_in_both_directions(pair, tmp_path_factory):
    ours, twin, _ = pair
    other, other_twin, other_state = load_pair(tmp_path_factory.mktemp("other"), models.wan(seed=5), SMOOTHED_MIX)
    lora = models.lora(other_state, 0.05)

    def merged(first, second):
        return sample(ModelMergeSimple().merge(first, with_lora(second, lora), 0.7)[0])

    expected = merged(twin, other_twin)
    for first, second in ((ours, other), (ours, other_twin), (twin, other)):
        assert relative_error(merged(first, second), expected) < 1e-4


def test_hook_loras_follow_their_conditioning_and_keyframes(pair, kernel_calls):
    ours, twin, state = pair
    keyframes = comfy.hooks.HookKeyframeGroup()
    keyframes.add(comfy.hooks.HookKeyframe(strength=1.0, start_percent=0.0))
    keyframes.add(comfy.hooks.HookKeyframe(strength=-0.5, start_percent=0.3))

    def effect(model):
        hooks = comfy.hooks.create_hook_lora(models.lora(state, 0.02, seed=2) | bias_and_norm_diffs(state), 0.9, 0)
        hooks.set_keyframes_on_hooks(keyframes)
        negative = comfy.hooks.create_hook_lora(models.lora(state, 0.02, seed=3), 1.0, 0)
        model = with_lora(model, models.lora(state))
        before = sample(model, cfg=2.0)
        kernel_calls()
        hooked = sample(model, hooks=hooks, negative_hooks=negative, cfg=2.0)
        calls = kernel_calls()
        assert torch.equal(sample(model, cfg=2.0), before)
        return hooked - before, calls

    (ours_effect, calls), (twin_effect, _) = effect(ours), effect(twin)
    assert relative_error(ours_effect, twin_effect) < 0.01
    assert calls == {"cpu": 2 * LAYERS * STEPS}


def test_offloaded_layers_keep_their_lora_and_their_kernel(pair, kernel_calls, little_vram):
    ours, twin, state = pair
    lora = models.lora(state) | bias_and_norm_diffs(state)
    base, expected = sample(twin), sample(with_lora(twin, lora))
    patched = with_lora(ours, lora)
    for budget in (0.1, 1e9, 200_000):
        little_vram(budget)
        assert relative_error(sample(patched) - base, expected - base) < 0.01
        assert kernel_calls() == ONE_RUN
        assert patched.model.model_lowvram == (budget < 1e9)


def test_weights_never_change_and_removal_is_exact(pair):
    ours, _, state = pair
    weights, plain = stored(ours), sample(ours)
    assert not torch.equal(sample(with_lora(ours, models.lora(state))), plain)
    assert all(torch.equal(value, weights[key]) for key, value in stored(ours).items())
    assert torch.equal(sample(ours), plain)


def test_clones_do_not_leak_into_each_other(pair):
    ours, twin, state = pair
    loras = [models.lora(state, 0.05, seed=seed) for seed in (1, 2)]
    first, second = (with_lora(ours, lora) for lora in loras)
    first_twin, second_twin = (sample(with_lora(twin, lora)) for lora in loras)
    plain_twin = sample(twin)
    runs = [(first, first_twin), (second, second_twin), (first.clone(force_deepcopy=True), first_twin)]
    runs += [(ours, plain_twin), (second.deepclone_multigpu(), second_twin), (ours.deepclone_multigpu(), plain_twin)]
    for model, expected in runs + runs[:2]:
        assert relative_error(sample(model), expected) < 1e-5


def test_a_clone_made_from_comfyuis_own_class_keeps_the_branch(pair, monkeypatch):
    ours, _, state = pair
    patched = with_lora(ours, models.lora(state))
    expected = sample(patched)
    with monkeypatch.context() as patch:
        patch.setattr(patched, "is_dynamic", lambda: True)  # Only a GPU gets a dynamic patcher.
        clone = patched.clone(disable_dynamic=True)
    assert isinstance(clone, SideBranchPatcher) and clone.model is not ours.model
    assert torch.equal(sample(clone), expected)


def test_a_new_strength_moves_and_rebuilds_nothing(pair):
    ours, twin, state = pair
    lora = models.lora(state) | bias_and_norm_diffs(state)
    ours.offload_device = torch.device("cpu", 0)  # Moving there makes real copies.
    first = with_lora(ours, lora)
    sample(first)

    def addresses():
        layers = packed_layers(ours.model).values()
        return [each.data_ptr() for layer in layers for each in (layer.weight._qdata, *layer.side_branch[:2])]

    before = addresses()
    result = sample(with_lora(ours, lora, 0.5))
    assert before == addresses()
    assert relative_error(result, sample(with_lora(twin, lora, 0.5))) < 1e-5


def test_comfyui_sees_no_change_when_all_patches_are_side_branches(pair):
    ours, twin, state = pair
    loads = []
    ours.add_callback(CallbacksMP.ON_LOAD, lambda *_: loads.append(1))
    lora, diffs = models.lora(state), bias_and_norm_diffs(state)
    for patches, strength, expected_loads in ((lora, 1, 1), (lora, 2, 1), (diffs, 1, 2), (lora, 1, 3), (lora, 3, 3)):
        expected = sample(with_lora(twin, patches, strength))
        assert relative_error(sample(with_lora(ours, patches, strength)), expected) < 1e-5
        assert len(loads) == expected_loads


def test_attaching_allocates_no_full_size_weight(pair):
    ours, _, state = pair
    patched, sizes = with_lora(ours, models.lora(state)), [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.element_size() > 1 and result.dim() == 2:
                known = any(isinstance(arg, torch.Tensor) and arg.data_ptr() == result.data_ptr() for arg in args)
                sizes.append(0 if known else result.numel())
            return result

    with Watch():
        comfy.model_management.load_models_gpu([patched])
    assert all(branches(ours)) and 0 < max(sizes) < 128 * 128


def test_memory_accounting_counts_loras_and_unloading_frees_them(pair):
    ours, _, state = pair
    lora = models.lora(state)
    patched, lora_bytes = with_lora(ours, lora).clone(), sum(tensor.nbytes for tensor in lora.values())
    assert patched.model_size() == ours.model_size() + lora_bytes
    sample(patched)
    assert patched.loaded_size() == patched.model_size()
    comfy.model_management.unload_all_models()
    assert patched.loaded_size() == 0 and not any(branches(ours))


def test_nodes_that_force_patching_find_the_lora_in_the_weights(pair):
    ours, twin, state = pair
    lora = models.lora(state, 0.5)
    patched = with_lora(ours, lora)
    comfy.model_management.load_models_gpu([patched], force_patch_weights=True)
    layer = ours.model.diffusion_model.blocks[0].self_attn.q
    assert relative_error(layer.weight.dequantize(), state["blocks.0.self_attn.q.weight"]) > 0.4
    assert not any(branches(ours))
    assert relative_error(sample(patched), sample(with_lora(twin, lora))) < 1e-5


def test_a_lora_for_another_model_size_is_refused(pair):
    ours, _, _ = pair
    with pytest.raises(ValueError, match=r"LoRA does not fit layer .*blocks\.0\..*another model"):
        sample(with_lora(ours, models.lora(models.wan(dim=256))))


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize(("share", "too_coarse"), [(0.5, False), (0.01, True)])
def test_saving_includes_the_lora(tmp_path, caplog, little_vram, offloaded, share, too_coarse):
    ours, twin, state = load_pair(tmp_path, writers=[reference.comfy_fp8, reference.musubi_block])
    lora = models.lora(state, share) | bias_and_norm_diffs(state)
    base, expected = sample(twin), sample(with_lora(twin, lora))
    if offloaded:
        little_vram(0.1)
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), with_lora(ours, lora))
    assert relative_error(sample(load(tmp_path / "saved.safetensors")) - base, expected - base) < 0.3
    assert ("too coarse" in caplog.text) == too_coarse
    assert any("too coarse" in notice.message for notice in report(tmp_path).warnings) == too_coarse


def test_merge_mode_has_no_branch_and_is_undone_exactly(tmp_path, kernel_calls):
    ours, twin, state = load_pair(tmp_path, lora_mode="merge")
    plain, lora = sample(ours), models.lora(state, 0.5)
    assert 0.01 < effect_error(ours, twin, lambda model: with_lora(model, lora)) < 0.3
    patched = with_lora(ours, lora)
    kernel_calls()
    merged = sample(patched)
    assert kernel_calls() == ONE_RUN and not any(branches(ours))
    assert report(tmp_path, lora_mode="merge").loras == {"merged and rounded again": LAYERS}
    with torch.inference_mode(False):  # As Unload Models runs.
        comfy.model_management.unload_all_models()
    assert torch.equal(sample(patched), merged)
    assert torch.equal(sample(ours), plain)


def test_merge_mode_reports_offloaded_layers(tmp_path, little_vram):
    ours, twin, state = load_pair(tmp_path, writers=SMOOTHED_MIX, lora_mode="merge")
    little_vram(0.1)
    assert effect_error(ours, twin, lambda model: with_lora(model, models.lora(state))) < 0.01
    sample(with_lora(ours, models.lora(state)))
    assert report(tmp_path, lora_mode="merge").loras == {"patched on the fly (by ComfyUI)": 15, "side branch": 5}


def layer_keys(model):
    return [layer.layer_key for layer in packed_layers(model.model).values()]


@pytest.mark.parametrize("memory", ["resident", "offloaded", "dynamic"])
def test_kernels_keep_what_they_know_of_a_weight_from_run_to_run(pair, tmp_path, monkeypatch, little_vram, memory):
    ours, _, state = pair
    if memory == "dynamic":
        dynamic_vram.install(monkeypatch)
        ours = load(tmp_path / "quantized.safetensors")
    elif memory == "offloaded":
        little_vram(0.1)
    patched = with_lora(ours, models.lora(state))
    sample(patched)
    keys, gains = layer_keys(ours), [branch.gains for branch in branches(ours)]
    sample(patched.clone())
    assert all(map(operator.is_, gains, [branch.gains for branch in branches(ours)]))
    for model in (ours, with_lora(ours, bias_and_norm_diffs(state)), patched):
        sample(model)
    assert all(map(operator.is_, keys, layer_keys(ours)))
    comfy.model_management.unload_all_models()


@pytest.mark.parametrize("way", ["merge", "dynamic merge", "forced", "assignment", "state dict"])
def test_kernels_forget_a_weight_that_gets_other_values(tmp_path, monkeypatch, way):
    if way == "dynamic merge":
        dynamic_vram.install(monkeypatch)
    options = {"lora_mode": "merge"} if "merge" in way else {}
    ours, _, state = load_pair(tmp_path, models.wan(blocks=1), [reference.comfy_fp8], **options)
    layer, other = ours.model.diffusion_model.blocks[0].self_attn.q, ours.model.diffusion_model.blocks[0].self_attn.k
    patched, keys = with_lora(ours, models.lora(state, 0.5)), []
    lazy = LazyWeight("", "", unwrap(other.weight), Corrections())
    steps = {
        "forced": [partial(comfy.model_management.load_models_gpu, [patched], force_patch_weights=True)],
        "assignment": [lambda: comfy.utils.set_attr_param(layer, "weight", other.weight)],
        "state dict": [lambda: layer.load_state_dict({"weight": lazy}, False)],
    }.get(way) or [partial(sample, each) for each in (patched, with_lora(ours, models.lora(state, seed=2)), ours)]
    for step in (partial(sample, ours), *steps):
        step()
        keys.append(layer.layer_key)
    assert len(set(map(id, keys))) == len(keys)
    comfy.model_management.unload_all_models()
