"""Layers in ComfyUI's own formats: its kernels and fused paths, with our side branch."""

import comfy.hooks
import comfy.model_management
import comfy.ops
import comfy.quant_ops
import comfy.sd
import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from safetensors.torch import load_file

from quantloader.hosts.comfyui.internals import calling_forward, host_formats
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from support import dynamic_vram, models, reference
from support.integer_layers import HOST_WRITERS, kitchen_kernel_calls
from support.lora_kinds import lora_file
from support.native import STEPS, effect_error, load, load_pair, sample, with_lora
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = 10
HOST_FUSES = hasattr(comfy.ops, "linear_input_act")  # Then `ffn.2` takes its GELU along.
UNFUSED = {"plain": LAYERS * STEPS}
AS_STOCK = {"plain": (LAYERS - 1) * STEPS, "fused": STEPS} if HOST_FUSES else UNFUSED


def pair(folder, format="int8-convrot", **options):
    if format == "w4a8" and "asym_w4a8_int8" not in host_formats():
        pytest.skip("this ComfyUI is older than W4A8")
    return load_pair(folder, models.wan(dim=256, blocks=1), [HOST_WRITERS[format]], **options)


def stock(folder):
    return comfy.sd.load_diffusion_model(str(folder / "quantized.safetensors"))


def counted(monkeypatch, model, **inputs):
    with kitchen_kernel_calls(monkeypatch) as calls:
        return sample(model, **inputs), calls


@pytest.mark.parametrize("format", HOST_WRITERS)
def test_exact_is_exact_and_a_lora_has_its_whole_effect(tmp_path, monkeypatch, little_vram, format):
    ours, twin, state = pair(tmp_path, format, matmul="exact")
    result, calls = counted(monkeypatch, ours)
    assert relative_error(result, sample(twin)) < 1e-5 and not calls
    for budget, lora in ((1e9, models.lora(state, 0.01)), (0.1, lora_file("LoKr with DoRA", state))):
        little_vram(budget)
        assert effect_error(ours, twin, lambda model, lora=lora: with_lora(model, lora)) < 1e-3


@pytest.mark.parametrize("format", HOST_WRITERS)
def test_the_kernels_are_stocks_with_a_lora_or_without(tmp_path, monkeypatch, format):
    ours, twin, state = pair(tmp_path, format)
    expected, stock_calls = counted(monkeypatch, stock(tmp_path))
    assert stock_calls == (AS_STOCK if format.startswith("int8") else UNFUSED)
    lora = models.lora(state, 0.5)
    for _ in range(2):
        result, calls = counted(monkeypatch, ours)
        assert torch.equal(result, expected) and calls == stock_calls
        result, calls = counted(monkeypatch, with_lora(ours, lora))
        assert calls == UNFUSED
        assert relative_error(result, sample(with_lora(twin, lora))) < 2 * relative_error(expected, sample(twin))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_fused_path_keeps_a_lora_on_its_one_layer(tmp_path, monkeypatch, dynamic):
    _, twin, state = pair(tmp_path)
    lora = models.lora(state, 0.5, layers=["blocks.0.ffn.2"])
    expected = sample(with_lora(twin, lora)) - sample(twin)
    if dynamic:
        dynamic_vram.install(monkeypatch)
    ours = load(tmp_path / "quantized.safetensors")
    plain = sample(ours)
    for inputs in (
        {"model": with_lora(ours, lora)},
        {"model": ours, "hooks": comfy.hooks.create_hook_lora(lora, 1, 0)},
    ):
        result, calls = counted(monkeypatch, **inputs)
        assert relative_error(result - plain, expected) < 0.05 and calls == UNFUSED
    result, calls = counted(monkeypatch, ours)
    assert torch.equal(result, plain) and calls == AS_STOCK
    with torch.inference_mode(False):  # As Unload Models runs.
        comfy.model_management.unload_all_models()
    assert torch.equal(sample(ours), plain)


@pytest.mark.parametrize("matmul", ["auto", pytest.param("exact", marks=pytest.mark.release)])
def test_blocks_compile_whole_with_every_kind_of_term(tmp_path, monkeypatch, matmul):
    torch._dynamo.reset()
    ours, _, state = pair(tmp_path, matmul=matmul)
    patched = with_lora(with_lora(ours, lora_file("LoKr", state)), lora_file("DoRA", state))
    expected, expected_calls = counted(monkeypatch, patched)
    compiled = patched.clone()
    set_torch_compile_wrapper(compiled, "aot_eager", fullgraph=True, keys=["diffusion_model.blocks.0"])
    result, calls = counted(monkeypatch, compiled)
    assert relative_error(result, expected) < (1e-5 if matmul == "exact" else 2e-3)  # An int8 can round the other way.
    assert calls == expected_calls == (UNFUSED if matmul == "auto" else {})
    torch._dynamo.reset()


@pytest.mark.parametrize(("format", "matmul", "kind"), [("w4a4", "auto", "full-size diff"), ("w4a8", "exact", "LoRA")])
def test_a_layer_that_is_dequantized_compiles_whole(tmp_path, format, matmul, kind):
    torch._dynamo.reset()
    layers = ["blocks.0.ffn.0"]
    ours, twin, state = pair(tmp_path, format, layers=layers, matmul=matmul)
    lora = lora_file(kind, state, layers)
    compiled = with_lora(ours, lora)
    set_torch_compile_wrapper(compiled, "aot_eager", fullgraph=True, keys=[f"diffusion_model.{layers[0]}"])
    assert relative_error(sample(compiled), sample(with_lora(twin, lora))) < 1e-5
    torch._dynamo.reset()


def test_a_format_that_a_later_host_adds_keeps_its_kernel_under_a_lora(tmp_path, monkeypatch):
    """Stock quantizes the input itself for such a format, as it does for its FP8."""
    monkeypatch.setitem(comfy.quant_ops.QUANT_ALGOS["int8_tensorwise"], "quantize_input", True)
    ours, twin, state = pair(tmp_path, "int8")
    lora = models.lora(state, 0.5)
    result, calls = counted(monkeypatch, with_lora(ours, lora))
    assert relative_error(result, sample(with_lora(twin, lora))) < 0.02 and calls == UNFUSED


def test_smoothing_on_an_integer_layer_is_applied(tmp_path):
    def smoothed(weight):
        smoothing = torch.linspace(0.5, 2, weight.shape[1])
        stored, values = HOST_WRITERS["int8"](weight / smoothing)
        return stored | {"pre_quant_scale": smoothing}, values * smoothing

    ours, twin, _ = load_pair(tmp_path, models.wan(blocks=1), [smoothed])
    assert relative_error(sample(ours), sample(twin)) < 0.02


@pytest.mark.parametrize("format", ["int8-convrot", "w4a8"])
@pytest.mark.parametrize("budget", [1e9, 0.1])
def test_saving_includes_the_lora_and_stock_reads_it(tmp_path, little_vram, format, budget):
    ours, twin, state = pair(tmp_path, format)
    lora = models.lora(state, 1.0)
    base, expected = sample(twin), sample(with_lora(twin, lora))
    little_vram(budget)
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), with_lora(ours, lora))
    saved = comfy.sd.load_diffusion_model(str(tmp_path / "saved.safetensors"))
    assert relative_error(sample(saved) - base, expected - base) < (0.05 if format == "int8-convrot" else 0.3)


@pytest.mark.parametrize("with_a_lora", [False, True])
def test_the_report_says_when_a_forced_dtype_costs_the_kernel(tmp_path, monkeypatch, with_a_lora):
    """ComfyUI forces one on every text encoder."""
    ours, _, state = pair(tmp_path)
    plain = with_lora(ours, models.lora(state)) if with_a_lora else ours
    forced = plain.clone()
    forced.set_model_compute_dtype(torch.bfloat16)
    for model, kernel in ((forced, "exact"), (plain, "host")):
        _, calls = counted(monkeypatch, model)
        assert bool(calls) == (kernel == "host")
        layers = latest_report(str(tmp_path / "quantized.safetensors"), Options()).layers
        assert [layer.route for layer in layers].count(kernel) == LAYERS


def test_merge_mode_merges_and_is_undone(tmp_path, monkeypatch):
    ours, twin, state = pair(tmp_path, lora_mode="merge")
    plain, lora = sample(ours), models.lora(state, 0.5)
    result, calls = counted(monkeypatch, with_lora(ours, lora))
    assert relative_error(result, sample(with_lora(twin, lora))) < 0.02 and calls == AS_STOCK
    assert torch.equal(sample(ours), plain)


@pytest.mark.skipif("asym_w4a8_int8" not in host_formats(), reason="this ComfyUI is older than W4A8")
def test_the_report_gives_size_kernel_and_loras(tmp_path):
    writers = [HOST_WRITERS["w4a8"], reference.comfy_fp8]
    ours, _, state = load_pair(tmp_path, models.wan(dim=256, blocks=1), writers, matmul="exact")
    sample(with_lora(ours, models.lora(state)))
    report = latest_report(str(tmp_path / "quantized.safetensors"), Options("exact"))
    assert report.loras == {"side branch": LAYERS}
    layer, stored = next(each for each in report.layers if each.lora), load_file(tmp_path / "quantized.safetensors")
    assert (layer.format, layer.route, layer.reason) == ("asym_w4a8_int8", "exact", "matmul is exact")
    assert layer.nbytes == sum(value.nbytes for key, value in stored.items() if key.startswith(f"{layer.name}.weight"))


@pytest.mark.skipif(not HOST_FUSES, reason="this ComfyUI has no fused path")
@pytest.mark.parametrize(
    "loader", [stock, lambda folder: load(folder / "quantized.safetensors")], ids=["stock", "ours"]
)
def test_hooks_can_be_made_to_see_the_fused_layer(tmp_path, monkeypatch, loader):
    pair(tmp_path)
    model, seen = loader(tmp_path), []
    hook = model.model.diffusion_model.blocks[0].ffn[2].register_forward_hook(lambda *_: seen.append(1))
    with calling_forward(model.model):
        hooked, calls = counted(monkeypatch, model)
    hook.remove()
    assert len(seen) == STEPS and calls == UNFUSED
    result, calls = counted(monkeypatch, model)
    assert calls == AS_STOCK and torch.equal(result, hooked)
