from dataclasses import replace

import comfy_kitchen as ck
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantloader.ops.decode import decode
from quantloader.ops.formats import FP8_DTYPES, PER_CHANNEL
from quantloader.ops.packed import PackedWeight
from quantloader.ops.quantize import NotFiniteError, quantize, requantize, scheme_for
from quantloader.ops.quantize.rounding import encode_, round_
from quantloader.ops.scheme import Scheme
from support import reference
from support.conversion import decibels

FORMATS = tuple(reference.WRITERS)


def normal(*shape, seed=0, std=0.02):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * std


def values(weight):
    return decode(weight, torch.float32)


def tensors(weight):
    return [tensor.tolist() for tensor in (weight.qdata, weight.scale, weight.block_scale) if tensor is not None]


@pytest.mark.parametrize("codes", FP8_DTYPES)
def test_every_finite_bfloat16_gets_the_code_that_torch_gives(codes):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16).float()
    every, top = every[every.isfinite()], torch.finfo(FP8_DTYPES[codes]).max
    expected = every.clamp(-top, top).to(FP8_DTYPES[codes]).view(torch.uint8)
    assert torch.equal(encode_(round_(every, codes), codes), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_absmax_is_as_good_as_the_producers_own(format):
    weight = normal(256, 384)
    theirs = decibels(reference.WRITERS[format](weight)[1], weight)
    assert decibels(values(quantize(weight, format, search=False)), weight) == pytest.approx(theirs, abs=0.03)
    assert decibels(values(quantize(weight, format)), weight) >= theirs - 0.03


@pytest.mark.parametrize("power", [1, 2], ids=["normal", "heavy-tailed"])
def test_the_search_gains_as_read_by_kitchens_and_musubis_rules(power):
    weight = normal(256, 512)
    weight = (weight * normal(256, 512, seed=1, std=1).abs().add(0.5) ** (power - 1)).bfloat16()

    nvfp4 = quantize(weight, "nvfp4")
    scales = nvfp4.block_scale.view(torch.float8_e4m3fn)
    by_kitchen = ck.dequantize_nvfp4(nvfp4.qdata, nvfp4.scale.reshape(()), scales, torch.float32)
    gain = decibels(by_kitchen, weight) - decibels(reference.comfy_nvfp4(weight.float())[1], weight)
    assert gain >= (1.1 if power == 1 else 0.9)

    block = quantize(weight, "fp8-block")
    by_musubi = block.qdata.view(torch.float8_e4m3fn).bfloat16().view(256, -1, 64) * block.scale.bfloat16()[..., None]
    assert decibels(by_musubi.flatten(1), weight) >= decibels(reference.musubi_block(weight.float())[1], weight) + 1.1


@pytest.mark.parametrize("format", ["fp8-block", "nvfp4"])
def test_importance_lowers_the_error_of_the_output(format):
    weight, spread = normal(128, 256), normal(256, seed=1, std=1).exp()
    x = normal(512, 256, seed=2) * spread
    plain, weighted = (
        decibels(x @ values(quantize(weight, format, importance=importance)).T, x @ weight.T)
        for importance in (None, spread.square())
    )
    assert weighted > plain + 1


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(FORMATS),
    st.tuples(st.integers(1, 150), st.integers(1, 200)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.sampled_from([1e-36, 1e-12, 0.02, 1e12, 1e37]),
    st.booleans(),
)
def test_any_shape_and_magnitude(format, shape, dtype, std, search):
    weight = normal(*shape[::-1], std=std).to(dtype).t()
    weight[: shape[0] // 2, :64] = 0
    before = weight.clone()
    packed = quantize(weight, format, search=search)
    assert torch.equal(weight, before)
    assert packed.scheme == scheme_for(format, shape) and packed.nbytes == packed.scheme.nbytes
    assert not values(packed)[: shape[0] // 2, :64].any()
    assert decibels(values(packed), weight) > (15 if format == "nvfp4" else 24)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_and_nan_is_refused(format):
    weight = torch.zeros(20, 70)
    packed = quantize(weight, format)
    assert not values(packed).any() and (packed.scale > 0).all()
    changed = normal(20, 70)
    assert decibels(values(requantize(changed, packed)), changed) > 18
    for bad in (float("nan"), float("-inf")):
        weight[3, 5] = bad
        with pytest.raises(NotFiniteError):
            quantize(weight, format)
        with pytest.raises(NotFiniteError):
            requantize(weight, packed)


@pytest.mark.parametrize("format", FORMATS)
def test_chunks_and_threads_do_not_change_the_bytes(format, monkeypatch):
    weight, threads = normal(300, 1100), torch.get_num_threads()
    expected = tensors(quantize(weight, format))
    monkeypatch.setattr("quantloader.ops.quantize.rounding._ELEMENTS_AT_ONCE", {"cpu": 1 << 22})
    torch.set_num_threads(threads + 1)
    try:
        assert tensors(quantize(weight, format)) == expected
    finally:
        torch.set_num_threads(threads)


def test_the_search_does_not_shrink_nvfp4_weights():
    weight = normal(512, 1024)
    assert ((values(quantize(weight, "nvfp4")) * weight).sum() / weight.square().sum()) == pytest.approx(1, abs=3e-4)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "peak"),
    [(torch.bfloat16, 3.38e38), (torch.float32, 3.4e38), (torch.float16, 65504), (torch.bfloat16, 1e-36)],
)
def test_the_ends_of_the_float_range_survive(format, dtype, peak):
    weight = (normal(40, 96, std=0.4).clamp(-1, 1) * peak).to(dtype)
    calibrated = {"importance": torch.ones(96), "directions": torch.full((1, 96), 0.7)}
    results = [quantize(weight, format, **options) for options in ({}, {"search": False}, calibrated)]
    results.append(requantize(weight, quantize(weight / 2, format), seed=1))
    for packed in results:
        assert decode(packed, torch.bfloat16).isfinite().all()
        assert decibels(decode(packed, dtype), weight) > (13 if format == "nvfp4" else 24)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="format must be one of"):
        quantize(normal(4, 4), "int3")
    with pytest.raises(ValueError, match="2-D float"):
        quantize(normal(4), "nvfp4")
    with pytest.raises(ValueError, match="importance"):
        quantize(normal(4, 4), "nvfp4", importance=torch.ones(5))
    with pytest.raises(ValueError, match="directions"):
        quantize(normal(4, 4), "nvfp4", directions=torch.ones(1, 4))
    with pytest.raises(ValueError, match="cannot replace"):
        requantize(normal(4, 5), quantize(normal(4, 4), "nvfp4"))


def plain_e5m2(weight):
    codes = weight.to(torch.float8_e5m2).view(torch.uint8)
    return PackedWeight(Scheme("fp8", "e5m2", tuple(weight.shape)), codes, torch.ones(1, 1))


def fused_nvfp4(weight):
    packed = quantize(weight, "nvfp4")
    scale = packed.scale * torch.linspace(0.5, 2, len(weight))[:, None]
    return replace(packed, scheme=replace(packed.scheme, block=PER_CHANNEL), scale=scale)


@pytest.fixture(params=[*FORMATS, plain_e5m2, fused_nvfp4])
def like(request):
    weight = normal(150, 200)
    packed = request.param(weight) if callable(request.param) else quantize(weight, request.param)
    return replace(packed, input_scale=torch.tensor(0.5))


@pytest.mark.parametrize("seed", [0, 7])
def test_unchanged_values_keep_their_codes(like, seed):
    for seen in (values(like), values(like).bfloat16(), values(like).bfloat16().float(), values(like).half()):
        again = requantize(seen, like, seed)
        assert tensors(again) == tensors(like)
        assert (again.scheme, again.input_scale) == (like.scheme, like.input_scale)


def test_a_small_change_survives_only_stochastic_rounding(like):
    old = values(like)
    change = normal(150, 200, seed=3, std=0.0002)
    state = torch.get_rng_state()
    merged = [requantize(old + change, like, seed) for seed in range(1, 17)]
    assert torch.equal(state, torch.get_rng_state())
    assert tensors(merged[0]) == tensors(requantize(old + change, like, 1)) != tensors(merged[1])

    def gain(weight):
        return (((values(weight) - old) * change).sum() / change.square().sum()).item()

    assert sum(map(gain, merged)) / len(merged) == pytest.approx(1, abs=0.08)
    assert gain(requantize(old + change, like, 0)) < 0.7


@pytest.mark.parametrize("factor", [1e-4, 3.3, 1e7])
def test_blocks_that_overflow_or_shrink_get_new_scales(like, factor):
    new = normal(150, 200, seed=4) * factor
    least = {"e2m1": 18.5, "e5m2": 25, "e4m3": 31}[like.scheme.codes]
    assert decibels(values(requantize(new, like)), new) > least


def test_one_overflowing_value_leaves_the_other_rows_alone(like):
    new = values(like)
    new[0, 0] = 4 * new.abs().max()
    result = values(requantize(new, like, seed=1))
    assert result[0, 0].item() == pytest.approx(new[0, 0].item(), rel=0.35)
    assert decibels(result[1:], new[1:]) > 80


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_gpu_quantizes_as_well_as_the_cpu(format):
    weight = normal(300, 1100).bfloat16()
    on_cpu, on_gpu = quantize(weight, format), quantize(weight.cuda(), format)
    assert on_gpu.qdata.is_cuda
    assert decibels(values(on_gpu).cpu(), weight) == pytest.approx(decibels(values(on_cpu), weight), abs=0.02)
    assert tensors(requantize(values(on_cpu).cuda(), on_cpu, seed=1)) == tensors(on_cpu)
