"""A LoRA on long inputs goes into the GEMM, with its whole effect and no noise to speak of."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quantloader.ops.decode import decode
from quantloader.ops.dispatch import packed_linear
from quantloader.ops.formats import PER_CHANNEL
from quantloader.ops.linear import linear
from quantloader.ops.lora.adapter import Adapter
from quantloader.ops.lora.forms import LowRank
from quantloader.ops.lora.side_branch import SideBranch
from quantloader.ops.quantize import quantize
from quantloader.ops.select import selector
from quantloader.ops.tensor.layout import wrap
from support.emulator import H100, RTX_30, RTX_50, emulate
from support.forced_kernels import PAIRS, SERVED, fp8, on_emulated_gpu, only
from support.random_weights import random_weight
from support.reference import relative_error

CPU = torch.device("cpu")
TINY_LIMITS = (8, 32)


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def lora(value, share, rank=64, dtype=torch.bfloat16, strengths=(1.0,)):
    """A branch whose change is `share` of the weight's norm, and that change in float64."""
    down, up = randn(rank, value.shape[1], seed=2) / 40, randn(len(value), rank, seed=3)
    up *= share * value.norm() / (up @ down).norm()
    branch = SideBranch.of([Adapter(LowRank(up, down), strengths)], tuple(value.shape), CPU, dtype)
    return branch, (branch.down.double() @ branch.up.double()).t()


@pytest.fixture
def ways():
    """A function that gives the ways in which branches arrived since it was last called."""
    selector.lora_calls.clear()

    def since_last():
        found = dict(selector.lora_calls)
        selector.lora_calls.clear()
        return found

    return since_last


@pytest.mark.parametrize(("kernel_id", "backend"), PAIRS)
def test_every_kernel_takes_a_lora_in(kernel_id, backend, kernel_calls, ways):
    way = "folded" if kernel_id == "int8" else "appended" if backend == "triton" else "beside"
    with on_emulated_gpu(kernel_id, backend, length_limits=TINY_LIMITS):
        for scheme, rank in zip(SERVED[kernel_id][1], (64, 5, 130), strict=False):
            if rank != 64 and kernel_id != "fp8-tiles":
                scheme = replace(scheme, shape=(37, 141))
            weight, value = random_weight(scheme)
            stored = weight.qdata.clone()
            branch, change = lora(value, 0.23, rank)
            x = randn(40, scheme.shape[1], seed=1).bfloat16()
            y = linear(x, wrap(weight, x.dtype), None, branch=branch)
            assert (kernel_calls(), ways()) == ({kernel_id: 1}, {way: 1})
            assert relative_error(y, x.double() @ (value + change).t()) < (0.13 if kernel_id == "nvfp4" else 0.05)
            assert torch.equal(weight.qdata, stored)


@pytest.mark.parametrize(
    ("kernel_id", "backend", "format", "dtype"),
    [
        ("int8", "kitchen", "fp8-tensor", torch.bfloat16),
        ("int8", "kitchen", "nvfp4", torch.float16),
        pytest.param("int8", "triton", "fp8-tensor", torch.float16, marks=pytest.mark.release),
        pytest.param("nvfp4", "triton", "nvfp4", torch.float16, marks=pytest.mark.release),
        pytest.param("mxfp8", "triton", "mxfp8", torch.bfloat16, marks=pytest.mark.release),
        ("fp8-scaled", "triton", "fp8-tensor", torch.float16),
        pytest.param("expanded", "triton", "nvfp4", torch.bfloat16, marks=pytest.mark.release),
    ],
)
def test_the_whole_effect_arrives_and_costs_no_accuracy(kernel_id, backend, format, dtype, ways):
    original = randn(1024, 1024, seed=0) * 0.02
    packed = quantize(original, format, search=False).with_policy("fast", "auto")
    weight, x = wrap(packed, dtype), randn(768, 1024, seed=1).to(dtype)

    def decibels(y, truth):
        return -20 * math.log10(relative_error(y, truth))

    with on_emulated_gpu(kernel_id, backend, length_limits=TINY_LIMITS):
        bare = linear(x, weight, None)
        for share in (0.001, 0.05):
            branch, change = lora(original, share, dtype=dtype)
            opposite, _ = lora(original, share, dtype=dtype, strengths=(-1.0,))
            y = linear(x, weight, None, branch=branch).float()
            effect, wanted = (y - linear(x, weight, None, branch=opposite)) / 2, x.float() @ change.float().t()
            assert (effect * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.01), share
            truth = x.float() @ original.t() + wanted
            assert decibels(y, truth) > decibels(branch.add_to(bare.clone(), x), truth) - 0.3, share
    assert "beside" not in ways()


@pytest.mark.parametrize("kernel_id", ["int8", "nvfp4", "fp8-scaled"])
def test_nothing_touches_the_output_after_the_gemm(kernel_id):
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op._schema.is_mutable and args[0].shape == (40, 144) and op is not torch.ops.aten.copy_.default:
                passes.append(op)
            return op(*args, **(kwargs or {}))

    weight, value = random_weight(SERVED[kernel_id][1][0])
    branch, _ = lora(value, 0.05)
    for tokens, expected in ((40, 0), (4, 1)):
        passes, x = [], randn(40 // tokens, tokens, 192, seed=1).bfloat16()
        with on_emulated_gpu(kernel_id, "triton", length_limits=TINY_LIMITS), Ops():
            packed_linear(x, weight, None, branch=branch)
        assert len(passes) == expected


@pytest.mark.parametrize(("kernel_id", "backend"), [("int8", "kitchen"), ("int8", "triton"), ("nvfp4", "triton")])
def test_schedules_new_strengths_and_smoothing(kernel_id, backend, ways):
    packed, value = random_weight(SERVED[kernel_id][1][0])
    weight, x = wrap(packed, torch.bfloat16), randn(40, 192, seed=1).bfloat16()
    branch, change = lora(value, 0.23, strengths=(1.0, 0.0, -0.5))
    smoothing = torch.rand(192, generator=torch.Generator().manual_seed(0)) + 1

    def error(strength, step=None, smoothing=None):
        y = linear(x, weight, None, branch=branch.at(step), smoothing=smoothing)
        base = value if smoothing is None else value * smoothing
        return relative_error(y, x.double() @ (base + strength * change).t())

    with on_emulated_gpu(kernel_id, backend, length_limits=TINY_LIMITS):
        for step, strength in enumerate((1.0, 0.0, -0.5, -0.5)):
            assert error(strength, torch.tensor(step)) < 0.13
        branch = branch._replace(gains=-torch.ones(1, 64))
        assert error(-1.0, smoothing=smoothing) < 0.13
        assert "beside" not in ways()
        branch = branch._replace(gains=torch.ones(1, 64))
        smoothing[3] = 0
        assert error(1.0, smoothing=smoothing) < 0.13
        assert ways() == {"beside": 1}


@pytest.mark.parametrize(("kernel_id", "way"), [("int8", "folded"), ("fp8-rowwise", "beside")])
def test_a_lora_on_rows_that_are_zero_arrives(kernel_id, way, ways):
    original = randn(144, 256, seed=0) * 0.02
    branch, change = lora(original, 1e-3)
    original[: 144 if kernel_id == "int8" else 9] = 0
    packed, x = quantize(original, "fp8-channel"), randn(40, 256, seed=1).bfloat16()
    with on_emulated_gpu(kernel_id, "triton", length_limits=TINY_LIMITS):
        y = linear(x, wrap(packed, x.dtype), None, branch=branch)
    assert ways() == {way: 1}
    assert relative_error(y[:, :9], x.double() @ change[:9].t()) < 0.03


@pytest.mark.parametrize(
    ("policy", "dtype", "way"),
    [
        ({"matmul": "exact"}, torch.float16, "beside"),
        ({"full_precision": True}, torch.bfloat16, "beside"),
        ({"full_precision": True}, torch.float16, "folded"),
    ],
)
def test_exact_layers_stay_exact(policy, dtype, way, kernel_calls, ways):
    packed = quantize(randn(512, 512, seed=0) * 0.02, "fp8-tensor")
    packed, x = replace(packed, scheme=replace(packed.scheme, **policy)), randn(256, 512, seed=1).to(dtype)
    value = decode(packed, dtype).double()
    branch, change = lora(value.float(), 1e-3, dtype=dtype)
    with emulate(RTX_30, triton=False, length_limits=TINY_LIMITS):
        y = linear(x, wrap(packed, dtype), None, branch=branch).double()
    assert (kernel_calls(), ways()) == ({"exact": 1}, {way: 1})
    assert relative_error(y, x.double() @ (value + change).t()) < torch.finfo(dtype).eps
    if way == "folded":
        wanted = x.double() @ change.t()
        assert ((y - x.double() @ value.t()) * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.01)


def test_a_large_branch_is_not_rounded_to_four_bits_and_the_report_says_so(ways):
    packed = quantize(randn(256, 256, seed=0) * 0.02, "nvfp4")
    (branch, _), x = lora(decode(packed, torch.float32), 1.0, rank=32), randn(40, 256, seed=1).bfloat16()
    with on_emulated_gpu("nvfp4", "triton", length_limits=TINY_LIMITS):
        linear(x, wrap(packed, x.dtype), None, branch=branch)
        choice = selector.describe(packed.scheme, CPU)
    assert (ways(), choice.fallback) == ({"beside": 1}, False)
    assert "run beside it" in choice.reason


def test_a_lora_whose_ranks_fall_off_steeply_arrives_whole(ways):
    packed, x = quantize(randn(512, 512, seed=0) * 0.02, "nvfp4"), randn(512, 512, seed=1).bfloat16()
    weight, (branch, _) = wrap(packed, x.dtype), lora(decode(packed, torch.float32), 0.2)
    branch.up.mul_((torch.arange(1, 65)[:, None] ** -1.5 * 4).bfloat16())
    wanted = x.float() @ branch.down.float() @ branch.up.float()
    with on_emulated_gpu("nvfp4", "triton", length_limits=TINY_LIMITS):
        effect = linear(x, weight, None, branch=branch).float() - linear(x, weight, None)
    assert ways() == {"appended": 1}
    assert (effect * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.01)


def test_a_branch_under_a_new_layer_key_keeps_its_size():
    packed, value = random_weight(SERVED["nvfp4"][1][0])
    (branch, change), x = lora(value, 0.23), randn(40, 192, seed=1).bfloat16()
    with on_emulated_gpu("nvfp4", "triton", length_limits=TINY_LIMITS):
        for gain in (4, 1):
            weight = wrap(replace(packed, scale=packed.scale * gain), x.dtype)
            y = linear(x, weight, None, branch=branch, layer_key=torch.empty(0))
            assert relative_error(y, x.double() @ (value * gain + change).t()) < 0.13


def test_a_kernel_that_loses_the_lora_fails_its_check(monkeypatch, kernel_calls, ways):
    from quantloader.ops.kernels import lora_columns

    join = lora_columns._join_columns
    monkeypatch.setattr(
        lora_columns, "_join_columns", lambda weight, tail: join(weight, replace(tail, qdata=tail.qdata * 0))
    )
    weight, value = random_weight(fp8(PER_CHANNEL))
    (branch, change), x = lora(value, 0.23), randn(40, 192, seed=1).bfloat16()
    with emulate(H100, length_limits=TINY_LIMITS), only("fp8-rowwise"):
        y = linear(x, wrap(weight, x.dtype), None, branch=branch)
        assert "with Triton is switched off" in selector.describe(weight.scheme, CPU).reason
    assert (kernel_calls(), ways()) == ({"fp8-rowwise": 1}, {"beside": 1})
    assert relative_error(y, x.double() @ (value + change).t()) < 0.04


def test_a_compiled_layer_takes_its_lora_in_at_any_step_and_precision(kernel_calls, ways):
    packed, value = random_weight(SERVED["nvfp4"][1][0])
    weight, x = wrap(packed, torch.bfloat16), randn(2, 40, 192, seed=1).bfloat16()
    branch, change = lora(value, 0.23, strengths=(1.0, -1.0))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(
        lambda x, step: linear(x, weight, None, branch=branch.at(step)), backend=backend, fullgraph=True
    )
    with emulate(RTX_50, length_limits=TINY_LIMITS), torch.no_grad():
        for step, strength in enumerate((1, -1)):
            with selector.precise_inputs(step == 0):
                y = compiled(x, torch.tensor(step))
            assert relative_error(y, x.double() @ (value + strength * change).t()) < (0.13 if step else 0.02)
    assert (len(graphs), kernel_calls(), ways()) == (1, {"int8": 1, "nvfp4": 1}, {"folded": 1, "appended": 1})


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_branch_under_autocast_with_a_float32_input(needs_gradient):
    packed, value = random_weight(fp8())
    branch, change = lora(value, 0.23, rank=5, dtype=torch.float32)
    x = randn(4, 192, seed=1).requires_grad_(needs_gradient)
    with torch.autocast("cpu", torch.bfloat16):
        y = linear(x, wrap(packed, torch.float32), None, branch=branch)
    assert (y.dtype, len(branch.up)) == (torch.bfloat16, 8)
    assert relative_error(y.detach(), x.detach().double() @ (value + change).t()) < 0.01
    if needs_gradient:
        y.sum().backward()
        assert relative_error(x.grad[0], (value + change).sum(0)) < 0.02
