"""Calibration sees every layer that runs, wherever and however ComfyUI runs it."""

import comfy.sd
import pytest
import torch

from quantloader.convert import Calibrator, convert, load_calibration, save_calibration
from quantloader.convert.calibration.recorder import GrowingCalibrator, start_calibration
from quantloader.hosts.comfyui.calibration import calibrating, model_tensors
from support import models, native, newer_host
from support.architectures import narrow
from support.conversion import decibels, saved
from support.integer_layers import HOST_WRITERS
from support.probe_nodes import ProbeInputs

pytestmark = pytest.mark.usefixtures("like_a_prompt")


def hooks_on(model):
    return [(len(module._forward_pre_hooks), len(module._forward_hooks)) for module in model.model.modules()]


def recorded(model, sample=native.sample, rank=False, resume=None):
    calibrator, hooks = Calibrator(resume), hooks_on(model)
    result = sample(calibrating(model, calibrator, rank, lambda: None))
    assert hooks_on(model) == hooks
    return calibrator.statistics(), result


def test_layers_that_run_before_the_first_step_are_recorded(tmp_path):
    name, path = "minimax_h3", tmp_path / "h3.safetensors"
    with narrow.narrowed(name):
        narrow.write(name, path)
        model = comfy.sd.load_diffusion_model(str(path))
        statistics, result = recorded(model, lambda each: narrow.sample(each, name), rank=True)
        assert torch.equal(result, narrow.sample(model, name))
    linear = {key for key, layer in model.model.diffusion_model.named_modules() if hasattr(layer, "in_features")}
    assert statistics.keys() == linear and statistics.runs == 1
    refiner = [layer for key, layer in statistics.items() if key.startswith("token_refiner.")]
    assert refiner and all(layer.rankings == 0 for layer in refiner)  # No step runs it, so none can rank it.


@pytest.mark.parametrize("is_newer_host", [False, True])
def test_an_int8_layer_that_comfyui_fuses_with_its_activation_is_recorded(tmp_path, monkeypatch, is_newer_host):
    if is_newer_host:
        newer_host.install(monkeypatch)
    ours, twin, _ = native.load_pair(tmp_path, models.wan(dim=256, blocks=1), [HOST_WRITERS["int8-convrot"]])
    expected = recorded(twin)[0]["blocks.0.ffn.2"]
    for model in (ours, comfy.sd.load_diffusion_model(str(tmp_path / "quantized.safetensors"))):
        before = native.sample(model)
        statistics, result = recorded(model)
        assert torch.equal(result, before) and statistics["blocks.0.ffn.2"].tokens == expected.tokens
        assert torch.allclose(statistics["blocks.0.ffn.2"].mean_square, expected.mean_square, rtol=0.1)


def test_a_lora_left_in_the_model_does_not_make_it_another_model(tmp_path):
    state = models.wan()
    model = comfy.sd.load_diffusion_model(str(saved(tmp_path / "wan.safetensors", state)))
    first, _ = recorded(model)
    biases = {key.removesuffix(".bias"): value for key, value in state.items() if key.endswith(".bias")}
    patched = native.with_lora(model, {f"diffusion_model.{name}.diff_b": bias / 5 for name, bias in biases.items()})
    assert not torch.equal(native.sample(patched), native.sample(model))
    native.sample(patched)
    assert recorded(patched, resume=first)[0].runs == 2


def test_a_failed_run_leaves_no_hook(tmp_path):
    model = comfy.sd.load_diffusion_model(str(saved(tmp_path / "wan.safetensors", models.wan())))
    hooks = hooks_on(model)
    with pytest.raises(RuntimeError):
        native.sample(calibrating(model, Calibrator(), True, lambda: None), text=7)
    assert hooks_on(model) == hooks


@pytest.mark.parametrize("format", ["nvfp4", "w4a8"])
def test_stock_comfyui_samples_a_calibrated_file_closer_to_the_original(tmp_path, format):
    source, calibration = saved(tmp_path / "wan.safetensors", models.wan()), tmp_path / "calibration.safetensors"
    statistics, expected = recorded(comfy.sd.load_diffusion_model(str(source)))
    save_calibration(statistics, calibration)
    quality = []
    for name, given in (("plain", None), ("calibrated", calibration)):
        result = convert(source, tmp_path / f"{name}.safetensors", format, calibration=given, for_stock=True)
        assert result.stock_reads == "yes" and not result.warnings
        quality.append(decibels(native.sample(comfy.sd.load_diffusion_model(result.path)), expected))
    assert quality[1] > quality[0] + 3


def test_a_repeat_is_known_however_comfyui_batches_it(tmp_path, monkeypatch):
    model = comfy.sd.load_diffusion_model(str(saved(tmp_path / "wan.safetensors", models.wan(blocks=1))))
    start_calibration(path := tmp_path / "c.safetensors", model_tensors(model))
    calibrator, batches = GrowingCalibrator(path), []
    model.model.diffusion_model.head.register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))

    def runs_after(**inputs):
        native.sample(calibrating(model, calibrator, False, calibrator.save_run), cfg=4.0, **inputs)
        return load_calibration(path).runs

    assert runs_after() == 1
    monkeypatch.setattr(model.model, "memory_required", lambda shape, **_: 1e15 * (shape[0] - 1))
    assert runs_after() == 1 and set(batches) == {1, 2}
    assert runs_after(seed=5) == 2
    make = ProbeInputs.make

    def another_prompt(*inputs):
        ((context, extras),), latent = make(*inputs)
        return [[context.flip(1), extras]], latent

    monkeypatch.setattr(ProbeInputs, "make", another_prompt)
    assert runs_after(seed=5) == 3
