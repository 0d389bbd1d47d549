from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from quantloader.cli.bench.measure import peak_bytes
from quantloader.ops import cpu, cpu_decode
from quantloader.ops.decode import decode
from quantloader.ops.dispatch import packed_linear
from quantloader.ops.formats import FP8_DTYPES, PER_CHANNEL, PER_TENSOR
from quantloader.ops.packed import PackedWeight
from quantloader.ops.scheme import Scheme
from quantloader.ops.tensor.layout import wrap
from support.random_weights import random_weight
from support.reference import relative_error

TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 2e-6, torch.float64: 2e-7}
KINDS = {
    "tensor": ("fp8", "e4m3", PER_TENSOR),
    "e5m2-channel": ("fp8", "e5m2", PER_CHANNEL),
    "block": ("fp8", "e4m3", (1, 64)),
    "tile": ("fp8", "e4m3", (128, 128)),
    "mxfp8": ("mxfp8", "e4m3", PER_TENSOR),
    "nvfp4": ("nvfp4", "e2m1", PER_TENSOR),
    "fused-nvfp4": ("nvfp4", "e2m1", PER_CHANNEL),
}
STRIDES = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "stepped": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def make(kind, shape=(300, 330)):
    layout, codes, block = KINDS[kind]
    return random_weight(Scheme(layout, codes, shape, block))


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@st.composite
def schemes(draw):
    shape = draw(st.integers(1, 300)), draw(st.integers(1, 200))
    layout = draw(st.sampled_from(["fp8", "mxfp8", "nvfp4"]))
    codes = "e2m1" if layout == "nvfp4" else draw(st.sampled_from(["e4m3", "e5m2"]))
    lengths = st.sampled_from([0, 1, 3, 16, 64, 128, 500])
    blocks = st.tuples(lengths, lengths) if layout == "fp8" else st.sampled_from([PER_TENSOR, PER_CHANNEL])
    return Scheme(layout, codes, shape, draw(blocks))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    scheme=schemes(),
    tokens=st.sampled_from([1, 2, 7, 33, 70]),
    dtype=st.sampled_from(list(TOLERANCE)),
    strides=st.sampled_from(list(STRIDES)),
    with_bias=st.booleans(),
    budget=st.sampled_from([None, 100, 3000, 20000]),
)
def test_any_layout_matches_float64(scheme, tokens, dtype, strides, with_bias, budget):
    weight, value = random_weight(scheme)
    x = STRIDES[strides](randn(tokens, scheme.shape[1], dtype=dtype))
    bias = randn(scheme.shape[0], 2, dtype=dtype)[:, 0] if with_bias else None
    operands = [t for t in (x, bias, weight.qdata, weight.scale, weight.block_scale) if t is not None]
    before = [t.clone() for t in operands]
    with pytest.MonkeyPatch.context() as patch:
        if budget:  # Small weights then take many chunks, panels and batches, as large ones do.
            patch.setattr(cpu_decode, "CHUNK_ELEMENTS", budget)
            patch.setattr(cpu, "LOOK_UP_ELEMENTS", 0)
            for name in ("PANEL_BYTES", "INPUT_BYTES", "PRODUCT_BYTES"):
                patch.setattr(cpu, name, budget * 12)
        y, values = cpu.linear(x, weight, bias), cpu.dequantize(weight, dtype)

    assert values.is_contiguous() and values.dtype == dtype
    assert torch.equal(values, value.float().to(dtype))
    assert y.is_contiguous() and y.dtype == dtype and y.shape == (tokens, scheme.shape[0])
    offset = bias.double() if with_bias else torch.zeros(())
    magnitude = x.double().abs() @ value.abs().t() + offset.abs()
    assert ((y - (x.double() @ value.t() + offset)).abs() <= TOLERANCE[dtype] * magnitude + 1e-7).all()
    assert all(map(torch.equal, operands, before))


@every_kind
def test_dequantize_equals_the_plain_decoder(kind):
    weight, _ = make(kind, (700, 2100))
    assert torch.equal(cpu.dequantize(weight, torch.bfloat16), decode(weight, torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_exact_keeps_the_rounded_weight_but_avoids_an_emulated_matmul(dtype, monkeypatch, kernel_calls):
    class NoHalfMatmul(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert not ("mm" in op.name() or "linear" in op.name()) or args[0].dtype == torch.float32
            return op(*args, **(kwargs or {}))

    monkeypatch.setattr(cpu, "has_bf16_matmul", lambda: False)
    (weight, value), x = make("block"), randn(40, 330, dtype=dtype)
    with NoHalfMatmul():
        y = packed_linear(x, weight.with_policy("exact", "auto"), None)
    assert kernel_calls() == {"exact": 1}
    expected = (x.double() @ value.float().to(dtype).double().t()).to(dtype)
    assert (y != expected).float().mean() < 0.01  # Only the order of the sums differs.


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("codes", FP8_DTYPES)
def test_every_code_survives_flush_to_zero(codes, rows):
    qdata = torch.arange(256).to(torch.uint8).repeat(rows, 1)
    expected = qdata.view(FP8_DTYPES[codes]).float()
    torch.set_flush_denormal(True)
    try:
        values = cpu.dequantize(PackedWeight(Scheme("fp8", codes, (rows, 256)), qdata, torch.ones(1, 1)), torch.float32)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("kind", ["tensor", "e5m2-channel", "block", "mxfp8", "nvfp4"])
def test_a_nan_code_reaches_its_output_alone(kind, code):
    weight, _ = make(kind)
    (weight.block_scale if kind == "nvfp4" else weight.qdata)[0, 0] = code
    assert cpu.dequantize(weight, torch.float32)[0, 0].isnan()
    for tokens in (1, 40):
        is_nan = cpu.linear(randn(tokens, 330), weight, None).isnan()
        assert is_nan[:, 0].all() and not is_nan[:, 1:].any()


@every_kind
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("tokens", [1, 40])
def test_extreme_inputs(kind, dtype, tokens):
    weight, value = make(kind)
    bias = randn(300, dtype=dtype)
    assert torch.equal(cpu.linear(torch.zeros(tokens, 330, dtype=dtype), weight, bias), bias.expand(tokens, -1))
    x = randn(tokens, 330, dtype=dtype).sign() * 10_000
    assert relative_error(cpu.linear(x, weight, None), x.double() @ value.t()) < TOLERANCE[dtype]


def test_block_scales_at_an_odd_offset():
    weight, value = make("nvfp4")
    shifted = replace(weight, block_scale=STRIDES["unaligned"](weight.block_scale))
    assert torch.equal(cpu.dequantize(shifted, torch.float32), value.float())


@every_kind
def test_in_and_out_of_inference_mode(kind):
    cpu_decode._constant.cache_clear()
    cpu_decode._table.cache_clear()
    with torch.inference_mode():
        (weight, _), x = make(kind), randn(40, 330)
        inside = cpu.linear(x, weight, None)
    assert torch.equal(cpu.linear(x, weight, None), inside)
    assert torch.equal(cpu.linear(x.clone().requires_grad_(), weight, None), inside)


def test_ignores_the_default_device():
    (weight, _), x = make("tile"), randn(40, 330)
    expected = cpu.linear(x, weight, None)
    cpu_decode._constant.cache_clear()
    with torch.device("meta"):
        assert torch.equal(cpu.linear(x, weight, None), expected)


def test_threads_share_no_scratch():
    cases, x = [make(kind, (600, 1024)) for kind in KINDS] * 4, randn(3, 1024)
    with ThreadPoolExecutor(4) as pool:
        errors = pool.map(lambda case: relative_error(cpu.linear(x, case[0], None), x.double() @ case[1].t()), cases)
        assert max(errors) < TOLERANCE[torch.float32]


class MatmulDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "mm" in op.__name__ or "linear" in op.__name__:
            self.seen.add(args[0].dtype)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_inputs_avoid_emulated_matmuls(monkeypatch, dtype, tokens, onednn):
    monkeypatch.setattr(cpu, "has_bf16_matmul", lambda: False)
    if not onednn:
        monkeypatch.setattr(cpu, "has_onednn_linear", lambda: False)
    (weight, value), x = make("block"), randn(tokens, 330, dtype=dtype)
    with MatmulDtypes() as matmuls:
        y = cpu.linear(x, weight, None)
        cpu.add_low_rank(y.clone(), x, randn(330, 4, dtype=dtype), torch.ones(1, 4), randn(4, 300, dtype=dtype))
    assert matmuls.seen == {torch.float32}
    assert relative_error(y, x.double() @ value.t()) < TOLERANCE[dtype]


@pytest.mark.parametrize(("shape", "tokens"), [((2560, 5120), 1), ((2560, 5120), 64), ((64, 512), 40_000)])
def test_scratch_is_bounded(shape, tokens):
    qdata = torch.zeros(shape, dtype=torch.uint8)
    weight = PackedWeight(Scheme("fp8", "e4m3", shape), qdata, torch.ones(1, 1))
    x = torch.ones(tokens, shape[1], dtype=torch.float16)
    peak = peak_bytes(lambda: cpu.linear(x, weight, None), x.device)
    assert 0 < peak - tokens * shape[0] * x.element_size() <= 32 << 20


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("tokens", [0, 1, 41])
def test_add_low_rank(monkeypatch, dtype, tokens):
    monkeypatch.setattr(cpu, "PRODUCT_BYTES", 10 * (50 + 70) * 4)
    y, x, down, up = (randn(*shape, dtype=dtype) for shape in ((tokens, 50), (tokens, 70), (70, 3), (3, 50)))
    gains = torch.tensor([[0.5, 0.0, -2.0]])
    expected = y.double() + (x.double() @ down.double() * gains) @ up.double()
    cpu.add_low_rank(y, STRIDES["transposed"](x), down, gains, up)
    assert (y - expected).norm() <= TOLERANCE[dtype] * expected.norm()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("tokens", [1, 40])
def test_f_linear_under_autocast(kernel_calls, mode, tokens):
    (weight, value), x = make("block"), randn(tokens, 330)
    with mode(), torch.autocast("cpu", torch.bfloat16):
        y = torch.nn.functional.linear(x, wrap(weight, torch.float32))
    assert kernel_calls() == {"cpu": 1}
    assert y.dtype == torch.bfloat16
    assert relative_error(y, x.double() @ value.t()) < TOLERANCE[torch.bfloat16]
