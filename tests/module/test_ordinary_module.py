"""What people do with any PyTorch module, after `load_model`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import save_file
from torch import nn

from quantloader import checkpoint_tensors, load_model, load_state_dict
from quantloader.ops.tensor.kitchen import parts_of
from support.every_format import MIXES, WIDTH, Stack, inputs, write_stack
from support.integer_layers import HOST_WRITERS, kitchen_kernel_calls
from support.reference import relative_error

X = inputs()


@pytest.fixture
def load(tmp_path):
    def loaded(kinds, seed=0, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        twin, model = write_stack(path, kinds, seed), Stack(len(kinds))
        load_model(model, path, **options)
        return model, twin

    return loaded


@pytest.fixture(params=MIXES)
def kinds(request):
    return MIXES[request.param]


def is_quantized(model):
    return all(isinstance(block[1].weight, QuantizedTensor) for block in model.blocks)


@pytest.mark.parametrize("matmul", ["auto", "exact"])
def test_a_checkpoint_of_the_module_reads_back_exactly(load, kinds, tmp_path, matmul):
    model, again = load(kinds, matmul=matmul)[0], Stack(len(kinds))
    save_file(checkpoint_tensors(model), tmp_path / "saved.safetensors")
    assert not load_model(again, tmp_path / "saved.safetensors", matmul=matmul).warnings
    assert is_quantized(again) and torch.equal(again(X), model(X))
    # Integer layers stay exact unasked. The others may take the `cpu` kernel, which sums in another order.
    load_model(again, tmp_path / "saved.safetensors")
    assert relative_error(again(X), model(X)) < 1e-5


def test_safetensors_refuses_a_weight_that_it_would_garble(load, tmp_path):
    with pytest.raises(RuntimeError, match="checkpoint_tensors"):
        save_file(load(["nvfp4"])[0].state_dict(), tmp_path / "garbage.safetensors")


def test_copies_are_whole_and_separate(load, kinds, tmp_path):
    model, _ = load(kinds)
    expected = model(X)
    torch.save(model, tmp_path / "whole.pt")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies.append(torch.load(tmp_path / "whole.pt", weights_only=False))
    for tensor in (*parts_of(model.blocks[0][1].weight), *model.buffers()):
        tensor.zero_()
    for each in copies:
        assert is_quantized(each) and isinstance(each.blocks[0][1].weight, nn.Parameter)
        assert torch.equal(each(X), expected)


@torch.no_grad()
def test_share_memory(load, kinds):
    model, _ = load(kinds)
    expected = model(X)
    model.share_memory()
    assert all(part.is_shared() for block in model.blocks for part in parts_of(block[1].weight))
    assert torch.equal(model(X), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_saved_state_dict_loads_safely_into_any_other_format(load, kinds, tmp_path, assign):
    allowed = set(torch.serialization.get_safe_globals())
    model, _ = load(kinds)
    other, _ = load([*kinds[1:], "smoothed"], seed=1)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    other.load_state_dict(state, assign=assign or kinds == ["svdquant"])  # That file's head is floats.
    assert is_quantized(other) and torch.equal(other(X), model(X))
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_float_model_takes_the_values_or_names_what_it_would_lose(load):
    model, twin = load(["nvfp4", "w4a8"])
    floats = Stack(2)
    floats.load_state_dict(model.state_dict())
    assert relative_error(floats(X), twin(X)) < 1e-5
    with pytest.raises(RuntimeError, match="pre_quant_scale"):
        Stack(1).load_state_dict(load(["smoothed"])[0].state_dict())


def test_floats_replace_a_quantized_weight_only_when_assigned(load):
    model, floats = load(["smoothed"])[0], Stack(1)
    with pytest.raises(RuntimeError, match=r"blocks\.0\.1\.weight is quantized.*assign=True"):
        model.load_state_dict(floats.state_dict())
    model.load_state_dict(floats.state_dict(), assign=True)
    assert torch.equal(model(X), floats(X))


WRITES = {
    "rows": lambda w: w.__setitem__(slice(64), 0),
    "all": lambda w: w.__setitem__(..., 0),
    "indices": lambda w: w.__setitem__(torch.tensor([1]), 0),
    "columns of data": lambda w: w.data[:, :8].mul_(2),
    "view of a view": lambda w: w.view(-1)[:8].detach().zero_(),
    "chunk": lambda w: w.chunk(2)[0].zero_(),
    "transposed": lambda w: w.T.add_(1),
    "normal_": lambda w: w.normal_(),
    "masked_fill_": lambda w: w.masked_fill_(torch.ones(WIDTH, dtype=torch.bool), 0),
    "out": lambda w: torch.add(torch.ones(w.shape), 1, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "copy_": lambda w: w.copy_(torch.ones(w.shape)),
    "data": lambda w: setattr(w, "data", torch.ones(w.shape)),
}


@pytest.mark.parametrize("kind", ["nvfp4", "int8"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_write_raises_and_every_read_is_right(load, kind, mode):
    model, twin = load([kind])
    weight, values = model.blocks[0][1].weight, twin.blocks[0][1].weight
    with mode():
        for write in WRITES.values():
            with pytest.raises(RuntimeError, match="edit a quantized weight in place"):
                write(weight)
        for read in (lambda w: w[3:9, ::2], lambda w: w.chunk(3)[2], lambda w: w.flatten()[:9].clone().mul_(2)):
            assert relative_error(read(weight), read(values)) < 1e-6
        assert weight[0].tolist() == pytest.approx(values[0].tolist())
        assert type(weight.new_zeros(4, WIDTH)) is torch.Tensor


def test_a_copy_through_data_brings_the_scales(load):
    weight, other = (load(["nvfp4"], seed)[0].blocks[0][1].weight for seed in (0, 1))
    weight.data.copy_(other)
    assert torch.equal(weight.dequantize(), other.dequantize())


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_cannot_pretend_to_train_a_packed_weight(load, options):
    model, _ = load(["fp8-tensor"])
    weight = model.blocks[0][1].weight.requires_grad_()
    model(X).sum().backward()
    with pytest.raises(RuntimeError, match="edit a quantized weight in place"):
        torch.optim.Adam([weight], **options).step()


@pytest.mark.parametrize("kind", ["fp8-tensor", "nvfp4", *HOST_WRITERS])
def test_the_gradient_of_a_float32_input_through_a_bfloat16_weight(load, kind):
    model, twin = load([kind], dtype=torch.bfloat16)
    x = X.clone().requires_grad_()
    gradients = [torch.autograd.grad(F.linear(x, each.blocks[0][1].weight), x, X)[0] for each in (model, twin)]
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerates_offloading_keeps_each_kernel(load, kinds, kernel_calls, monkeypatch, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    model, _ = load(kinds)

    def run():
        with torch.no_grad(), kitchen_kernel_calls(monkeypatch) as calls:
            return model(X), kernel_calls() + calls

    expected, calls = run()
    accelerate.cpu_offload(model, "cpu", offload_buffers=offload_buffers)
    for _ in range(2):
        output, offloaded_calls = run()
        assert torch.equal(output, expected) and offloaded_calls == calls and calls.total() >= len(kinds)
    assert model.blocks[0][1].weight.is_meta


@pytest.mark.parametrize("matmul", ["auto", "exact"])
def test_integer_layers_compile(load, monkeypatch, matmul):
    model, _ = load(list(HOST_WRITERS), matmul=matmul)
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        compiled(X)
        with kitchen_kernel_calls(monkeypatch) as calls:
            output = compiled(X)
        assert relative_error(output, model(X)) < 1e-5
    assert calls.total() == (len(HOST_WRITERS) if matmul == "auto" else 0)


def test_a_files_state_dict_loads_into_a_loaded_model(load, tmp_path):
    model, _ = load(["nvfp4"])
    twin = write_stack(tmp_path / "other.safetensors", ["smoothed"], seed=1)
    state = load_state_dict(tmp_path / "other.safetensors", torch.float32)
    del state["head.0.weight"]  # It stays padded.
    model.load_state_dict(state, strict=False)
    assert relative_error(model.blocks[0](X), twin.blocks[0](X)) < 1e-5


@pytest.mark.parametrize("kind", ["nvfp4", *HOST_WRITERS])
def test_a_strided_input_keeps_the_kernel(load, kind, kernel_calls, monkeypatch):
    model, _ = load([kind])
    with torch.no_grad(), kitchen_kernel_calls(monkeypatch) as calls:
        model.blocks[0][1](X.transpose(0, 1))
    assert (calls + kernel_calls()).total() == 1


def test_a_files_weights_can_be_copied_and_pickled(tmp_path):
    write_stack(tmp_path / "model.safetensors", ["nvfp4"])
    state, key = load_state_dict(tmp_path / "model.safetensors"), "blocks.0.1.weight"
    for again in (copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
        assert isinstance(again[key], QuantizedTensor) and torch.equal(again[key].dequantize(), state[key].dequantize())


@pytest.mark.parametrize("kind", ["smoothed", "svdquant"])
def test_corrections_apply_within_what_offloading_wraps(load, kind):
    """Outside it, a buffer is elsewhere or still on its way. NaN stands for both."""
    layer = load([kind])[0].blocks[0][1]
    expected, forward = layer(X), layer.forward
    arrived = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    away = {name: buffer * torch.nan for name, buffer in arrived.items()}

    def offloaded_forward(x):
        layer._buffers.update(arrived)
        y = forward(x)
        layer._buffers.update(away)
        return y

    layer._buffers.update(away)
    layer.forward = offloaded_forward
    assert arrived and torch.equal(layer(X), expected)


@pytest.mark.parametrize("kind", ["smoothed", "svdquant"])
def test_corrections_apply_once_if_forward_was_replaced_before_the_load(tmp_path, kind):
    twin, model = write_stack(tmp_path / "model.safetensors", [kind], 0), Stack(1)
    layer = model.blocks[0][1]
    for _ in range(2):  # First the plain class's method, then the corrected one's.
        layer.forward = type(layer).forward.__get__(layer)
        load_model(model, tmp_path / "model.safetensors")
        assert relative_error(model(X), twin(X)) < 1e-5


def test_corrections_compile(load):
    model, twin = load(["svdquant"])
    torch.compiler.reset()
    with torch.no_grad():
        assert relative_error(torch.compile(model, fullgraph=True, backend="aot_eager")(X), twin(X)) < 1e-5


def test_a_checkpoint_holds_tied_floats_once(tmp_path):
    model, again = (nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8)) for _ in range(2))
    for each in (model, again):
        each[1].weight = each[0].weight
    save_file(checkpoint_tensors(model), tmp_path / "tied.safetensors")
    load_model(again, tmp_path / "tied.safetensors")
    assert again[1].weight is again[0].weight and torch.equal(again[1].weight, model[1].weight)


@pytest.mark.parametrize("kind", ["smoothed", "svdquant"])
def test_restoring_the_parameters_alone_keeps_the_corrections(load, kind):
    model, twin = load([kind])
    model.load_state_dict({name: weight.clone() for name, weight in model.named_parameters()})
    assert relative_error(model(X), twin(X)) < 1e-5


@pytest.mark.parametrize("kind", ["nvfp4", "w4a8"])
def test_a_write_to_a_cast_leaves_the_original(load, kind):
    weight, other = (load([kind], seed)[0].blocks[0][1].weight for seed in (0, 1))
    values, half = weight.dequantize(), torch.zeros(1, dtype=torch.float16)
    with torch.inference_mode():
        assert weight.to("cpu", torch.float32) is weight
        for cast in (weight.half(), weight.to("cpu", torch.float16), weight.to(half), weight.type_as(half)):
            cast.copy_(other)
    assert torch.equal(weight.dequantize(), values)
