"""Every spelling of a linear layer reaches the kernel, and the rest of torch sees the right values."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from quantloader import load_state_dict
from quantloader.ops.tensor.layout import as_parameter, is_packed, unwrap, wrap
from support.reference import WRITERS, relative_error

N, K = 256, 192
INPUTS = {
    "vector": lambda: torch.randn(K),
    "matrix": lambda: torch.randn(5, K),
    "batch": lambda: torch.randn(2, 5, K),
    "unfoldable batch": lambda: torch.randn(5, 2, K).transpose(0, 1),
    "unfoldable 4-D": lambda: torch.randn(3, 5, 2, K).transpose(0, 2),
    "strided columns": lambda: torch.randn(5, 2 * K)[:, ::2],
    "unaligned": lambda: torch.randn(5 * K + 1)[1:].view(5, K),
    "broadcast": lambda: torch.randn(1, 1, K).expand(2, 5, K),
    "large": lambda: torch.randn(5, K) * 10_000,
}


@pytest.fixture(params=WRITERS)
def layer(request, tmp_path):
    torch.manual_seed(0)
    stored, value = WRITERS[request.param](torch.randn(N, K))
    save_file({f"a.{suffix}": tensor for suffix, tensor in stored.items()}, tmp_path / "a.safetensors")
    return load_state_dict(tmp_path / "a.safetensors", torch.float32)["a.weight"], value


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_every_input_reaches_the_kernel(layer, kernel_calls, mode):
    weight, value = layer
    for name, make in INPUTS.items():
        for bias in (None, torch.randn(N)):
            x = make()
            before = x.clone()
            with mode():
                y = F.linear(x, weight, bias)
            assert kernel_calls() == {"cpu": 1}, name
            assert relative_error(y, x.double() @ value.double().t() + (0 if bias is None else bias)) < 1e-5, name
            assert torch.equal(x, before)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_zero_and_empty_inputs(layer, mode):
    weight, _ = layer
    bias = torch.randn(N)
    with mode():
        assert torch.equal(F.linear(torch.zeros(2, 3, K), weight, bias), bias.expand(2, 3, -1))
        assert F.linear(torch.zeros(0, K), weight, bias).shape == (0, N)
        assert F.linear(torch.zeros(2, 0, K), weight).shape == (2, 0, N)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_matmul_with_the_transpose_reaches_the_kernel(layer, kernel_calls, mode):
    weight, value = layer
    x = torch.randn(2, 5, K)
    with mode():
        for transposed in (weight.t(), weight.T, weight.mT, weight.transpose(0, 1)):
            assert relative_error(x @ transposed, x @ value.t()) < 1e-5
            assert kernel_calls() == {"cpu": 1}


def test_the_output_has_the_inputs_dtype(layer):
    weight, value = layer
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.randn(5, K).to(dtype)
        y = F.linear(x, weight)
        assert y.dtype == dtype and relative_error(y, x.float() @ value.t()) < 0.01


def test_an_input_of_the_wrong_width_is_refused(layer):
    with torch.inference_mode(), pytest.raises(RuntimeError, match="does not fit"):
        F.linear(torch.randn(2, K + 16), layer[0])


def test_gradients_reach_the_input(layer):
    weight, value = layer
    x = torch.randn(2, 5, K, requires_grad=True)
    F.linear(x, weight).sum().backward()
    assert relative_error(x.grad, value.sum(0).expand(2, 5, K)) < 1e-5


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_other_ops_see_the_values(layer, mode):
    weight, value = layer
    rows, left = torch.tensor([[200, 3], [0, 3]]), torch.randn(3, N)
    with mode():
        for op in (
            lambda w: w[3:9],
            lambda w: w.t()[1],
            lambda w: w.view(-1, 64) * 1,
            lambda w: w.expand(2, -1, -1) * 1,
            lambda w: w.t().t() + 1,
            lambda w: left @ w,
            lambda w: w @ w.t(),
            lambda w: F.embedding(rows, w),
            lambda w: torch.addmm(torch.ones(1), value[:3], w.t(), beta=2, alpha=3),
            lambda w: torch.ones(value.shape).add_(w),
        ):
            assert relative_error(op(weight), op(value)) < 1e-5


def test_casts_and_copies_keep_it_packed(layer):
    weight, value = layer
    other = torch.zeros(1, dtype=torch.float16)
    with torch.inference_mode():
        casts = [weight.to(other), weight.to("cpu", torch.float16), weight.type_as(other), weight.half()]
    for cast in (*casts, weight.clone().half()):
        assert is_packed(cast) and cast.dtype == torch.float16
        assert relative_error(cast.dequantize(), value) < 1e-3


def test_an_edit_in_place_is_refused_rather_than_lost(layer):
    weight, value = layer
    for edit in (lambda: weight.add_(value), weight.normal_, weight.neg_, lambda: torch._foreach_mul_([weight], 2)):
        with torch.no_grad(), pytest.raises(RuntimeError, match="edit a quantized weight in place"):
            edit()


@pytest.mark.parametrize("made_in", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_of_a_hosts_plain_weight_read_right_and_refuse_writes(layer, made_in, mode):
    with made_in():
        weight, value = wrap(unwrap(layer[0]), torch.float32), layer[1]
    views = (
        lambda w: w[:64],
        lambda w: w.data[:, :8],
        lambda w: w.T[0],
        lambda w: w.narrow(0, 1, 2),
        lambda w: w.chunk(2)[1],
        lambda w: w.reshape(-1, 64),
        lambda w: w.flatten(),
        lambda w: w.unbind()[3],
    )
    with mode():
        for view in views:
            assert relative_error(view(weight).clone().mul_(2), view(value) * 2) < 1e-5
            with pytest.raises(RuntimeError, match="edit a quantized weight in place"):
                view(weight).zero_()


def test_a_parameter_made_from_a_slice_follows_its_module(layer):
    weight, value = layer
    module = torch.nn.Linear(K, 8, bias=False)
    module.weight = torch.nn.Parameter(weight[:8])
    x = torch.randn(5, K, dtype=torch.float64)
    assert relative_error(module.double()(x), x @ value[:8].double().t()) < 1e-5


def test_fullgraph_compile_keeps_the_kernel_with_a_bias_and_two_lengths(layer, kernel_calls):
    weight, value = layer
    module = torch.nn.Linear(K, N).requires_grad_(False)
    module.weight = as_parameter(weight)
    torch._dynamo.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for tokens in (5, 9, 12):
        x = torch.randn(2, tokens, K)
        assert relative_error(compiled(x), F.linear(x, value, module.bias)) < 1e-5
        assert kernel_calls() == {"cpu": 1}


def test_two_copies_of_the_pack_share_a_process(run_python):
    script = """
import importlib.util, sys, torch, quantloader
spec = importlib.util.spec_from_file_location("second", quantloader.__file__)
sys.modules["second"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["second"])
packs = [[importlib.import_module(f"{name}.ops.{part}") for part in ("tensor.layout", "quantize", "select")]
         for name in ("quantloader", "second")]
for count, (layouts, quantizers, _) in enumerate(packs, 1):
    weight = layouts.wrap(quantizers.quantize(torch.eye(16), "fp8-tensor"), torch.float32)
    for _ in range(count):
        torch.nn.functional.linear(torch.ones(16), weight)
print([select.selector.call_totals().total() for *_, select in packs])
"""
    result = run_python("-c", script)
    assert result.stdout.strip() == "[1, 2]", result.stderr
