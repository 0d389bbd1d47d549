"""Inside ComfyUI, a write to a quantized weight works or raises, in our layouts and in comfy-kitchen's."""

import comfy.model_management
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor, TensorWiseINT8Layout

from quantloader.ops.kernels import call
from support import models, native, reference
from support.integer_layers import HOST_WRITERS
from support.strict_streams import strict_streams

FORMATS = {"fp8": reference.comfy_fp8, "nvfp4": reference.comfy_nvfp4, **HOST_WRITERS}
STATE = models.wan(dim=256, blocks=2)
LAYERS = {name: reference.block_layers(STATE)[index] for index, name in enumerate(FORMATS)}

WRITES = {
    "mul_": lambda weight: weight.mul_(0),
    "out=": lambda weight: torch.mul(weight.dequantize(), 0, out=weight),
    ".data =": lambda weight: setattr(weight, "data", torch.zeros(weight.shape, dtype=weight.dtype)),
    ".data.add_": lambda weight: weight.data.add_(1),
    "copy_": lambda weight: weight.copy_(torch.zeros(weight.shape)),
    "a row": lambda weight: weight.__setitem__(0, 0),
    "a slice": lambda weight: weight[:, :8].zero_(),
    "a view": lambda weight: weight.view(-1).zero_(),
    "the transpose": lambda weight: weight.t().zero_(),
    "nn.init": torch.nn.init.zeros_,
    "foreach": lambda weight: torch._foreach_mul_([weight], 0),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a file with one layer of each format, in both of its blocks."""
    folder, layers = tmp_path_factory.mktemp("writes"), list(LAYERS.values())
    layers += [name.replace("blocks.0.", "blocks.1.") for name in layers]
    native.load_pair(folder, STATE, list(FORMATS.values()), layers)
    return folder


def layers_of(model):
    return {name: model.model.diffusion_model.get_submodule(layer) for name, layer in LAYERS.items()}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_write_of_floats_raises_before_and_after_a_run(folder, like_a_prompt, mode):
    model = native.load(folder / "quantized.safetensors")

    def check():
        for layer in layers_of(model).values():
            before = layer.weight.dequantize()
            for write in WRITES.values():
                with torch.inference_mode(False), mode(), pytest.raises(RuntimeError, match="edit a quantized weight"):
                    write(layer.weight)
            assert torch.equal(layer.weight.dequantize(), before)

    check()
    native.sample(native.with_lora(model, models.lora(STATE)))
    check()
    comfy.model_management.unload_all_models()
    check()


@pytest.mark.parametrize(
    "write",
    [lambda old, new: old.copy_(new), lambda old, new: old.data.copy_(new), lambda old, new: setattr(old, "data", new)],
    ids=["copy_", ".data.copy_", ".data ="],
)
def test_another_quantized_weight_is_taken_whole_and_kernels_start_again(folder, like_a_prompt, write):
    model = native.load(folder / "quantized.safetensors", matmul="exact")
    x = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    for name, layer in layers_of(model).items():
        other = model.model.diffusion_model.get_submodule(LAYERS[name].replace("blocks.0.", "blocks.1.")).weight
        prepared = call.Call(x, None, None, x)
        prepared.prepare_once("fact", lambda: "old")
        layer.weight.data = layer.weight.clone()  # The file is mapped.
        assert prepared.prepare_once("fact", lambda: "new") == "new"

        write(layer.weight, other)

        expected = x @ other.dequantize().float().T + layer.bias
        assert reference.relative_error(layer(x), expected) < 1e-5
        assert prepared.prepare_once("fact", lambda: "newer") == "newer"


def test_comfyuis_own_copies_and_pins_are_as_before(folder, like_a_prompt, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "MAX_PINNED_MEMORY", 2**30)
    x = torch.zeros(1)
    prepared = call.Call(x, None, None, x)
    prepared.prepare_once("fact", lambda: "old")
    for layer in layers_of(native.load(folder / "quantized.safetensors")).values():
        copy = comfy.model_management.cast_to(layer.weight, device=torch.device("cpu", 0), copy=True)
        assert torch.equal(copy.dequantize(), layer.weight.dequantize()) and copy.data_ptr() != layer.weight.data_ptr()
        with strict_streams(watch_ops=False):
            assert comfy.model_management.pin_memory(layer.weight) and comfy.model_management.unpin_memory(layer.weight)
    assert prepared.prepare_once("fact", lambda: "new") == "old"


def test_kitchens_own_tensors_are_left_as_they_are():
    weight = QuantizedTensor.from_float(torch.ones(8, 64), TensorWiseINT8Layout.__name__)
    weight.mul_(0)  # Kitchen drops it.
    assert weight.dequantize().all() and "data" not in vars(QuantizedTensor)
