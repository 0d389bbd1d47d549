"""GGUF files in ComfyUI's sampler, against the stock loader on the values that the `gguf` package decodes."""

import ctypes
import mmap
from collections import Counter

import comfy.hooks
import comfy.memory_management
import comfy.model_management
import comfy.sd
import comfy_aimdo.model_mmap
import pytest
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from torch._dynamo.utils import counters

from quantloader.hosts.comfyui.linear import packed_layers
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from quantloader.ops.select import selector
from support import dynamic_vram, models
from support.emulator import H100, RTX_30, RTX_40, RTX_50, emulate
from support.gguf_files import TYPES, write_gguf
from support.lora_kinds import KINDS, ON_THE_KERNEL, lora_file
from support.native import STEPS, effect_error, load, sample, with_lora
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")

LAYERS = 20
ONE_RUN = {"cpu": LAYERS * STEPS}
FLUX_INPUTS = {"text": 64, "pooled": 64, "latent": "1,16,8,8"}


def twin_of(state):
    return comfy.sd.load_diffusion_model_state_dict({key: value.clone() for key, value in state.items()})


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    """The file's path, and its values. It has every type."""
    path = tmp_path_factory.mktemp("gguf") / "wan.gguf"
    return path, write_gguf(path, models.wan(dim=256), prefix="model.diffusion_model.")


@pytest.fixture
def pair(wan, like_a_prompt):
    return load(wan[0]), twin_of(wan[1]), wan[1]


@pytest.mark.parametrize(
    ("state", "inputs"), [(models.wan(dim=256), {}), (models.flux(256), FLUX_INPUTS)], ids=["wan", "flux"]
)
def test_exact_equals_the_float_twin_and_keeps_a_small_lora(tmp_path, kernel_calls, state, inputs):
    state = write_gguf(tmp_path / "model.gguf", state)
    ours, twin = load(tmp_path / "model.gguf", matmul="exact"), twin_of(state)
    assert relative_error(sample(ours, **inputs), sample(twin, **inputs)) < 1e-4
    assert kernel_calls() == {"exact": len(packed_layers(ours.model)) * STEPS} and len(packed_layers(ours.model)) >= 13
    assert effect_error(ours, twin, lambda model: with_lora(model, models.lora(state, 0.01)), **inputs) < 0.01
    assert not latest_report(str(tmp_path / "model.gguf"), Options(matmul="exact")).warnings


def test_weights_stay_packed_and_mapped_from_the_file(wan, pair):
    ours = pair[0]
    sample(ours)
    weights = [layer.weight for layer in packed_layers(ours.model).values()]
    assert {weight._params.scheme.variant for weight in weights} == {f"gguf-{name}" for name in TYPES}
    content = wan[0].read_bytes()
    starts = {weight._qdata.data_ptr() - content.index(weight._qdata.numpy().tobytes()) for weight in weights}
    assert len(starts) == 1
    assert ours.model_size() < len(content) * 1.01


def test_every_kind_of_lora(pair, kernel_calls):
    ours, twin, state = pair
    plain = sample(twin)
    for kind in KINDS:
        effects = [sample(with_lora(model, lora_file(kind, state), 0.8)) - plain for model in (ours, twin)]
        assert relative_error(*effects) < 1e-3, kind
        assert kernel_calls() == ONE_RUN or kind not in ON_THE_KERNEL


def test_clones_hooks_and_offloading(pair, kernel_calls, little_vram):
    ours, twin, state = pair
    lora, hooked = models.lora(state, 0.05), models.lora(state, 0.05, seed=2)

    def runs(model):
        hooks = comfy.hooks.create_hook_lora(hooked, 1.0, 0)
        return [sample(with_lora(model, lora)), sample(model.clone(), hooks=hooks), sample(model)]

    expected = runs(twin)
    for budget in (0.1, ours.model_size() * 0.9):
        little_vram(budget)
        assert max(map(relative_error, runs(ours), expected)) < 1e-5
        assert kernel_calls() == {"cpu": 3 * LAYERS * STEPS}
        assert ours.model.model_lowvram


class MappedFile:
    """comfy-aimdo's mapping, which needs a GPU's driver. ComfyUI reads from a Python file where it is given one."""

    def __init__(self, path):
        self.file = open(path, "rb")  # noqa: SIM115
        self.mapping = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY)

    def get(self):
        return ctypes.addressof(ctypes.c_uint8.from_buffer(self.mapping))

    def get_file_handle(self):
        return self.file

    def __del__(self):
        self.file.close()


@pytest.mark.parametrize("lora_mode", ["side-branch", "merge"])
def test_dynamic_vram_streams_it_from_the_file(wan, monkeypatch, kernel_calls, lora_mode):
    path, state = wan
    lora, twin = models.lora(state, 0.5), twin_of(state)
    plain, expected = sample(twin), sample(with_lora(twin, lora))
    dynamic_vram.install(monkeypatch)
    monkeypatch.setattr(comfy_aimdo.model_mmap, "ModelMMAP", MappedFile)
    monkeypatch.setattr(dynamic_vram.AddressSpace, "budget", 400_000)
    ours = load(path, lora_mode=lora_mode)
    assert ours.is_dynamic() and not latest_report(str(path), Options(lora_mode=lora_mode)).warnings
    for layer in packed_layers(ours.model).values():
        from_disk = torch.zeros_like(layer.weight._qdata)
        assert comfy.memory_management.read_tensor_file_slice_into(layer.weight._qdata, from_disk)
        assert torch.equal(from_disk, layer.weight._qdata)
    error = relative_error(sample(with_lora(ours, lora)) - plain, expected - plain)
    assert error < (0.5 if lora_mode == "merge" else 1e-4)
    assert relative_error(sample(ours), plain) < 1e-5
    assert kernel_calls() == {"cpu": 2 * LAYERS * STEPS}
    comfy.model_management.unload_all_models()


def test_blocks_compile_with_fullgraph(pair, kernel_calls):
    ours, twin, state = pair
    torch._dynamo.reset()
    counters.clear()
    compiled, lora = ours.clone(), models.lora(state, 0.05)
    set_torch_compile_wrapper(compiled, "aot_eager", fullgraph=True, keys=["diffusion_model.blocks.0"])
    assert relative_error(sample(with_lora(compiled, lora)), sample(with_lora(twin, lora))) < 1e-5
    assert kernel_calls() == ONE_RUN and counters["stats"]["unique_graphs"] == 1
    torch._dynamo.reset()


def test_a_saved_model_is_safetensors_with_the_same_blocks(pair, tmp_path):
    ours, twin, state = pair
    path, lora, plain = tmp_path / "saved.safetensors", models.lora(state, 0.5), sample(twin)
    comfy.sd.save_checkpoint(str(path), ours)
    assert relative_error(sample(load(path)), plain) < 1e-5
    with pytest.raises((KeyError, ValueError), match="quantloader"):  # It must not take the blocks for weights.
        comfy.sd.load_diffusion_model(str(path))
    comfy.sd.save_checkpoint(str(tmp_path / "merged.safetensors"), with_lora(ours, lora))
    effects = sample(load(tmp_path / "merged.safetensors")) - plain, sample(with_lora(twin, lora)) - plain
    assert relative_error(*effects) < 0.5


def test_the_quantize_option(wan, kernel_calls):
    ours = load(wan[0], quantize="fp8-tensor")
    assert {layer.weight._params.scheme.variant for layer in packed_layers(ours.model).values()} == {"fp8-tensor"}
    assert relative_error(sample(ours), sample(twin_of(wan[1]))) < 0.05


@pytest.mark.parametrize(
    ("gpu", "triton", "kernel"),
    [
        (RTX_30, False, "int8"),
        (RTX_40, True, "int8"),
        (RTX_50, False, "int8"),
        (H100, False, "exact"),
        pytest.param(RTX_30, True, "int8", marks=pytest.mark.release),
        pytest.param(RTX_40, False, "int8", marks=pytest.mark.release),
        pytest.param(RTX_50, True, "int8", marks=pytest.mark.release),
        pytest.param(H100, True, "exact", marks=pytest.mark.release),
    ],
    ids=str,
)
def test_default_kernels_take_three_loras_in_within_the_noise_limit(tmp_path, kernel_calls, gpu, triton, kernel):
    state = write_gguf(tmp_path / "wan.gguf", models.wan(dim=256, blocks=1), ["Q4_K", "Q6_K"])
    ours, twin = load(tmp_path / "wan.gguf"), twin_of(state)
    for seed in range(3):
        ours, twin = (with_lora(model, models.lora(state, 0.1, seed=seed)) for model in (ours, twin))
    ours.set_model_compute_dtype(torch.float16)
    ours.force_cast_weights = False
    sample(twin)  # Its weights now hold the LoRAs.
    merged = {key: twin.model.get_parameter(key).double() for key in packed_layers(ours.model)}
    errors, ways = [], Counter(selector.lora_calls)

    for key, layer in packed_layers(ours.model).items():

        def compare(layer, inputs, y, key=key):
            errors.append(relative_error(y.double() - layer.bias, inputs[0].double() @ merged[key].t()))

        layer.register_forward_hook(compare)
    with emulate(gpu, triton=triton, length_limits=(4, 64)):
        sample(ours, latent="1,16,2,12,12")  # 72 tokens count as long, and the text's 8 as medium.
    assert kernel_calls() == {kernel: 10 * STEPS}
    assert selector.lora_calls - ways == {"folded": 8 * STEPS, "beside": 2 * STEPS}
    assert len(errors) >= 9 * STEPS and max(errors) < 10 ** (-35 / 20)
