import comfy_kitchen as ck
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantloader.ops.decode import decode
from quantloader.ops.quantize import feedback, quantize
from support import reference
from support.conversion import decibels

FORMATS = tuple(reference.WRITERS)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def inputs(width, rank=12):
    """Tokens, and the true statistics of their kind."""
    mixing, spread = normal(rank, width, seed=1), normal(width, seed=2).mul(0.5).exp()
    variance = mixing.square().sum(0) + 0.25
    x = (normal(400, rank, seed=3) @ mixing + 0.5 * normal(400, width, seed=4)) * spread
    return x, {"importance": variance * spread.square(), "directions": mixing / variance.sqrt()}


def test_it_rounds_as_gptq_does_with_the_whole_matrix():
    weight, (_, statistics) = normal(24, 300), inputs(300)
    packed = quantize(weight, "fp8-tensor", **statistics)

    energy = statistics["importance"].double()
    directions = statistics["directions"].double() * energy.sqrt()
    moments = directions.T @ directions
    moments.diagonal().copy_(energy * (1 + feedback._DAMPING_BY_OWN) + feedback._DAMPING_BY_MEAN * energy.mean())
    order = energy.argsort(descending=True)
    inverse, left = moments[order][:, order].inverse(), weight.double()[:, order] / packed.scale
    codes = torch.empty_like(left)
    for column in range(300):
        codes[:, order[column]] = left[:, column].clamp(-448, 448).to(torch.float8_e4m3fn).double()
        share = inverse[column] / inverse[column, column]
        left -= (left[:, column] - codes[:, order[column]]).outer(share)
        inverse -= inverse[:, column].outer(share)
    same_rows = (packed.qdata.view(torch.float8_e4m3fn).double() == codes).all(1)
    assert same_rows.sum() >= 22  # One near tie changes the rest of its row.


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("search", [True, False])
def test_the_output_gains_in_every_format(format, search):
    weight, (x, statistics) = normal(150, 330).bfloat16(), inputs(330)
    weighted, fed_back = (
        decibels(x @ decode(quantize(weight, format, search=search, **options), torch.float32).T, x @ weight.float().T)
        for options in ({"importance": statistics["importance"]}, statistics)
    )
    assert fed_back > weighted + 8


def test_the_result_is_ordinary_nvfp4_with_zero_padding():
    weight, (x, statistics) = normal(40, 200), inputs(200)
    packed = quantize(weight, "nvfp4", **statistics)
    scales = packed.block_scale.view(torch.float8_e4m3fn)
    by_kitchen = ck.dequantize_nvfp4(packed.qdata, packed.scale.reshape(()), scales, torch.float32)
    assert decibels(x @ by_kitchen[:40, :200].T, x @ weight.T) > 29
    assert not by_kitchen[40:].any() and not by_kitchen[:, 200:].any()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.sampled_from(FORMATS), st.integers(8, 140), st.integers(1, 150), st.sampled_from([1e-30, 1.0, 1e30]))
def test_any_shape_with_idle_channels_and_zero_rows(format, rows, width, loudness):
    weight, (_, statistics) = normal(width, rows).t(), inputs(width, rank=min(width, 5))
    weight[0] = 0
    statistics["importance"] *= loudness
    statistics["importance"][1::3] = 0
    before = weight.clone()
    packed = quantize(weight, format, **statistics)
    values = decode(packed, torch.float32)
    assert torch.equal(weight, before) and packed.nbytes == packed.scheme.nbytes and not values[0].any()
    assert decibels(values, weight) > (14 if format == "nvfp4" else 24)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_gpu_gains_as_much_as_the_cpu(format):
    weight, (x, statistics) = normal(300, 1100), inputs(1100)
    on_cpu, on_gpu = (quantize(each, format, **statistics) for each in (weight, weight.cuda()))
    assert on_gpu.qdata.is_cuda
    cpu, gpu = (decibels(x @ decode(each, torch.float32).cpu().T, x @ weight.T) for each in (on_cpu, on_gpu))
    assert gpu == pytest.approx(cpu, abs=0.3)
