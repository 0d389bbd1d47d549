"""ModelOpt's SVDQuant layers, whose low-rank term is always beside the kernel."""

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_model_merging import ModelMergeSimple

from support import dynamic_vram, models, reference
from support.lora_kinds import lora_file
from support.native import STEPS, effect_error, load, load_pair, sample, with_lora
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = 10


def svdquant(weight):
    smoothing = torch.linspace(0.5, 2, weight.shape[1])
    left, singular, right = torch.linalg.svd(weight / smoothing, full_matrices=False)
    down, up = right[:16].contiguous(), (left[:, :16] * singular[:16]).contiguous()
    stored, rest = reference.comfy_nvfp4(weight / smoothing - up @ down)
    terms = {"pre_quant_scale": smoothing, "svdquant_lora_a": down, "svdquant_lora_b": up}
    return stored | terms, (rest + up @ down) * smoothing


@pytest.fixture
def pair(tmp_path, like_a_prompt):
    return load_pair(tmp_path, models.wan(blocks=1), [svdquant])


@pytest.mark.parametrize("memory", ["resident", "offloaded", "dynamic"])
def test_the_term_runs_alone_and_under_loras(pair, tmp_path, monkeypatch, little_vram, kernel_calls, memory):
    ours, twin, state = pair
    loras = [{}, models.lora(state, 0.05), lora_file("DoRA", state), lora_file("LoKr", state), {}]
    expected = [sample(with_lora(twin, lora)) for lora in loras]
    if memory == "dynamic":
        dynamic_vram.install(monkeypatch)
        ours = load(tmp_path / "quantized.safetensors")
    elif memory == "offloaded":
        little_vram(0.1)
    for lora, truth in zip(loras, expected, strict=True):
        assert relative_error(sample(with_lora(ours, lora)), truth) < 1e-5
        assert kernel_calls() == {"cpu": LAYERS * STEPS}
    comfy.model_management.unload_all_models()


@pytest.mark.parametrize("budget", [1e9, 0.1])
def test_the_models_size_counts_the_term_once(pair, tmp_path, little_vram, budget):
    def without_term(weight):
        stored, values = svdquant(weight)
        return {key: tensor for key, tensor in stored.items() if "lora" not in key}, values

    ours, _, state = pair
    (tmp_path / "plain").mkdir()
    plain, _, _ = load_pair(tmp_path / "plain", models.wan(blocks=1), [without_term])
    term_bytes = sum(4 * 16 * sum(state[f"{name}.weight"].shape) for name in reference.block_layers(state))
    little_vram(budget)
    for model in (ours, plain):
        sample(model)
    declarations = 100 * LAYERS  # ComfyUI counts them too, and they differ.
    assert ours.model_size() - plain.model_size() == pytest.approx(term_bytes, abs=declarations)
    assert ours.loaded_size() - plain.loaded_size() == pytest.approx(term_bytes, abs=declarations)


def test_the_term_is_in_diffs_merges_and_another_packs_patcher(pair):
    ours, twin, state = pair
    diff = lora_file("full-size diff", state)
    assert effect_error(ours, twin, lambda model: with_lora(model, diff)) < 1e-3
    expected = sample(twin)
    assert relative_error(sample(ModelMergeSimple().merge(twin, ours, 0.0)[0]), expected) < 1e-5
    sample(with_lora(ours, models.lora(state, 0.05)))
    assert relative_error(sample(ModelPatcher(ours.model, ours.load_device, ours.offload_device)), expected) < 1e-5


def test_saving_keeps_the_term_and_stock_refuses_the_file(pair, tmp_path):
    ours, twin, _ = pair
    path, base = str(tmp_path / "saved.safetensors"), sample(twin)
    comfy.sd.save_checkpoint(path, ours)
    assert relative_error(sample(load(path)), base) < 1e-5
    with pytest.raises(KeyError, match="quantloader"):
        comfy.sd.load_diffusion_model(path)


@pytest.mark.parametrize(("kind", "strength", "most_error"), [("LoRA", 0.1, 1e-3), ("LoKr", 10, 0.4)])
def test_saving_puts_a_lora_into_the_term_and_other_kinds_into_the_codes(pair, tmp_path, kind, strength, most_error):
    ours, twin, state = pair
    path, lora = str(tmp_path / "saved.safetensors"), lora_file(kind, state)
    base, expected = sample(twin), sample(with_lora(twin, lora, strength))
    comfy.sd.save_checkpoint(path, with_lora(ours, lora, strength))
    assert relative_error(sample(load(path)) - base, expected - base) < most_error
