"""Our MODEL under ComfyUI's own sampling, offloading, cloning and saving, against a float twin."""

import logging
import os

import comfy.memory_management
import comfy.model_management
import comfy.quant_ops
import comfy.sd
import comfy.utils
import folder_paths
import pytest
import torch
from safetensors.torch import load_file, save_file

from quantloader import CheckpointError
from quantloader.hosts.comfyui.files import LoadedFile
from quantloader.hosts.comfyui.linear import packed_layers
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from quantloader.nodes.loaders import ModelLoader
from quantloader.ops.tensor.layout import unwrap
from support import models, reference
from support.integer_layers import kitchen_kernel_calls
from support.native import STEPS, load, load_pair, sample
from support.reference import MIXED, WRITERS, quantize_state, relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = 20
FLUX_INPUTS = {"text": 64, "pooled": 64, "latent": "1,16,8,8"}


def matrices(state):
    return [key.removesuffix(".weight") for key, value in state.items() if value.dim() == 2]


@pytest.mark.parametrize(("matmul", "kernel"), [("auto", "cpu"), ("exact", "exact")])
def test_mixed_wan_matches_its_twin(tmp_path, kernel_calls, matmul, kernel):
    ours, twin, _ = load_pair(tmp_path, writers=(*WRITERS.values(), reference.smoothed_nvfp4), matmul=matmul)
    assert relative_error(sample(ours), sample(twin)) < 1e-5
    assert kernel_calls() == {kernel: LAYERS * STEPS}


def test_detection_sees_the_logical_width_of_an_all_nvfp4_flux(tmp_path, kernel_calls):
    state = models.flux()
    ours, twin, _ = load_pair(tmp_path, state, [reference.comfy_nvfp4], matrices(state))
    assert relative_error(sample(ours, **FLUX_INPUTS), sample(twin, **FLUX_INPUTS)) < 1e-5
    assert kernel_calls() == {"cpu": len(matrices(state)) * STEPS}


def test_padding_is_cut_to_the_models_shapes(tmp_path, kernel_calls):
    ours, twin, _ = load_pair(tmp_path, models.wan(ffn=200), [reference.comfy_nvfp4, reference.comfy_mxfp8])
    assert relative_error(sample(ours), sample(twin)) < 1e-5
    assert kernel_calls() == {"cpu": LAYERS * STEPS}


def test_a_prefixed_file_with_a_scaled_convolution(tmp_path):
    state = models.wan()
    quantized, twin = quantize_state(state, [reference.comfy_fp8], [*reference.block_layers(state), "patch_embedding"])
    save_file({f"model.diffusion_model.{key}": value for key, value in quantized.items()}, tmp_path / "q.safetensors")
    expected = sample(comfy.sd.load_diffusion_model_state_dict(twin))
    assert relative_error(sample(load(tmp_path / "q.safetensors")), expected) < 1e-5


def test_an_unquantized_file_loads_as_the_stock_loader_loads_it(tmp_path):
    _, twin, _ = load_pair(tmp_path)
    ours = load(tmp_path / "twin.safetensors")
    assert type(ours) is type(twin)
    assert type(ours.model.diffusion_model.head.head) is type(twin.model.diffusion_model.head.head)
    assert torch.equal(sample(ours), sample(twin))


def test_quantizing_on_load(tmp_path, kernel_calls):
    _, twin, _ = load_pair(tmp_path)
    ours = load(tmp_path / "twin.safetensors", quantize="fp8-block")
    assert 1e-4 < relative_error(sample(ours), sample(twin)) < 0.05
    assert kernel_calls() == {"cpu": LAYERS * STEPS}


def test_quantizing_on_load_stays_off_a_gpu_that_comfyui_does_not_use(tmp_path, monkeypatch):
    load_pair(tmp_path)
    with monkeypatch.context() as patch:  # As under --cpu. Any use of CUDA raises on a machine that has none.
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: 99)
        options = Options(quantize="fp8-tensor")
        tensors = LoadedFile(str(tmp_path / "twin.safetensors"), options).state
    assert tensors["blocks.0.ffn.0.weight"].stored.scheme.variant == "fp8-tensor"


def test_quantizing_to_int8_on_load(tmp_path, monkeypatch):
    _, twin, _ = load_pair(tmp_path, models.wan(dim=256, blocks=1))
    ours = load(tmp_path / "twin.safetensors", quantize="int8-convrot")
    with kitchen_kernel_calls(monkeypatch) as calls:
        assert 1e-4 < relative_error(sample(ours), sample(twin)) < 0.02
    assert calls.total() == 10 * STEPS


def test_saving_keeps_the_way_that_activations_are_scaled(tmp_path):
    load_pair(tmp_path)
    ours = load(tmp_path / "twin.safetensors", quantize="fp8w8a8-pt")
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), ours)
    before, after = (
        [unwrap(layer.weight).scheme for layer in packed_layers(model.model).values()]
        for model in (ours, load(tmp_path / "saved.safetensors"))
    )
    assert after == before and {scheme.activations for scheme in after} == {"per-tensor"}


def test_a_file_that_was_written_over_stops_the_run_and_makes_the_node_load_again(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(tmp_path)], {".safetensors"}))
    ours, _, _ = load_pair(tmp_path)
    path, inputs = tmp_path / "quantized.safetensors", {"unet_name": "quantized.safetensors"}
    before = ModelLoader.fingerprint_inputs(**inputs)
    sample(ours)
    assert ModelLoader.fingerprint_inputs(**inputs) == before
    os.utime(path, (1, 1))
    assert ModelLoader.fingerprint_inputs(**inputs) != before
    ours.model.diffusion_model.register_forward_pre_hook(lambda *_: pytest.fail("It read the changed file."))
    with pytest.raises(CheckpointError, match="written over"):
        sample(ours)


def test_so_does_one_that_is_written_over_during_the_run(tmp_path):
    ours, _, _ = load_pair(tmp_path)
    head = ours.model.diffusion_model.head
    head.register_forward_pre_hook(lambda *_: os.utime(tmp_path / "quantized.safetensors", (1, 1)))
    with pytest.raises(CheckpointError, match="written over"):
        sample(ours)


def test_an_unquantized_block_that_lacks_a_weight_is_refused(tmp_path):
    state = {key: value for key, value in models.wan().items() if not key.startswith("blocks.1.ffn.2.")}
    save_file(state, tmp_path / "q.safetensors")
    with pytest.raises(CheckpointError, match=r"q.safetensors: .*not found: .*blocks\.1\.ffn\.2\.weight"):
        load(tmp_path / "q.safetensors")


def test_a_file_with_no_model_in_it_is_refused(tmp_path):
    save_file(quantize_state({"blocks.0.x.weight": torch.randn(16, 16)})[0], tmp_path / "q.safetensors")
    with pytest.raises(CheckpointError, match="does not recognise a diffusion model"):
        load(tmp_path / "q.safetensors")


def test_offloaded_layers_keep_their_kernel(tmp_path, kernel_calls, little_vram):
    ours, twin, _ = load_pair(tmp_path)
    expected = sample(twin)
    for budget in (0.1, ours.model_size() * 0.95, 50_000):
        little_vram(budget)
        assert relative_error(sample(ours), expected) < 1e-5
        assert kernel_calls() == {"cpu": LAYERS * STEPS}
        assert ours.model.model_lowvram


def test_a_move_takes_the_codes_and_every_scale(tmp_path):
    ours, _, _ = load_pair(tmp_path, writers=(*MIXED, reference.smoothed_nvfp4))
    ours.model.to("meta")
    for layer in packed_layers(ours.model).values():
        assert all(tensor.is_meta for key, tensor in layer.state_dict().items() if key != "comfy_quant")


def test_another_compute_dtype_keeps_the_kernel(tmp_path, kernel_calls):
    ours, twin, _ = load_pair(tmp_path)
    ours.set_model_compute_dtype(torch.bfloat16)
    assert 1e-4 < relative_error(sample(ours), sample(twin)) < 0.05
    assert kernel_calls() == {"cpu": LAYERS * STEPS}


def test_the_size_is_the_packed_size_with_scales(tmp_path):
    ours, _, _ = load_pair(tmp_path, models.wan(), [reference.comfy_nvfp4])
    stored = sum(tensor.nbytes for tensor in load_file(tmp_path / "quantized.safetensors").values())
    assert ours.model_size() - ours.model.model_sampling.sigmas.nbytes == stored


def test_deep_clones_load_afresh(tmp_path, kernel_calls):
    ours, _, _ = load_pair(tmp_path)
    expected = sample(ours)
    kernel_calls()
    for clone in (ours.clone(force_deepcopy=True), ours.deepclone_multigpu()):
        assert clone.model is not ours.model
        assert torch.equal(sample(clone), expected)
        assert kernel_calls() == {"cpu": LAYERS * STEPS}


def test_weights_survive_dynamic_vrams_gathering(tmp_path, kernel_calls):
    ours, _, _ = load_pair(tmp_path, writers=list(WRITERS.values()))
    for layer in packed_layers(ours.model).values():
        parts = [layer.weight, layer.bias]
        buffer = torch.zeros(comfy.memory_management.vram_aligned_size(parts), dtype=torch.uint8)
        comfy.model_management.cast_to_gathered(parts, buffer)
        weight, bias = comfy.memory_management.interpret_gathered_like(parts, buffer)
        x = torch.randn(3, layer.in_features)
        assert unwrap(weight).scale.untyped_storage().data_ptr() == buffer.data_ptr()
        assert torch.equal(torch.nn.functional.linear(x, weight, bias), layer(x))
    assert kernel_calls() == {"cpu": 2 * LAYERS}


def test_dynamic_vrams_forced_move_of_a_small_layer_changes_nothing(tmp_path):
    ours, _, _ = load_pair(tmp_path, writers=(*MIXED, reference.smoothed_nvfp4))
    for key, layer in packed_layers(ours.model).items():
        before = layer.weight.dequantize()
        ours.patch_weight_to_device(key, device_to=torch.device("cpu"), force_cast=True)
        assert torch.equal(layer.weight.dequantize(), before)


@pytest.mark.parametrize("offloaded", [False, True])
def test_saving_and_reloading_changes_nothing(tmp_path, little_vram, offloaded):
    ours, _, _ = load_pair(tmp_path, models.wan(ffn=200), (*WRITERS.values(), reference.smoothed_nvfp4))
    expected = sample(ours)
    if offloaded:
        little_vram(0.1)
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), ours)
    assert relative_error(sample(load(tmp_path / "saved.safetensors")), expected) < 1e-6


def test_the_stock_loader_reads_a_saved_model_in_its_formats(tmp_path):
    writers = [reference.comfy_fp8, reference.comfy_mxfp8, reference.comfy_nvfp4]
    if "pre_quant_scale" in comfy.quant_ops.QUANT_ALGOS["nvfp4"]["parameters"]:  # 0.29 ignores it.
        writers.append(reference.smoothed_nvfp4)
    ours, _, _ = load_pair(tmp_path, writers=writers)
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), ours)
    stock = comfy.sd.load_diffusion_model(str(tmp_path / "saved.safetensors"))
    assert relative_error(sample(stock), sample(ours)) < 1e-5


def test_one_summary_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        ours, _, _ = load_pair(tmp_path)
    (summary,) = [record.getMessage() for record in caplog.records if "quantloader" in record.getMessage()]
    assert all(line in summary for line in ("fp8-tensor: 7 layers", "fp8-block: 7 layers", "nvfp4: 6 layers"))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    report = latest_report(str(tmp_path / "quantized.safetensors"), Options())
    assert {layer.route for layer in report.layers} == {"cpu", "torch"} and ours.model is not None


def test_loading_shows_progress_and_can_be_cancelled(tmp_path, monkeypatch):
    load_pair(tmp_path)
    updates = []

    def cancel(done, total, *_, **__):
        updates.append((done, total))
        comfy.model_management.interrupt_current_processing()

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        load(tmp_path / "quantized.safetensors")
    assert updates == [(1, LAYERS)]
