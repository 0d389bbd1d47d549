"""What happens when a kernel is wrong or raises, and when the doctor's settings are damaged."""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch

from quantloader.ops import devices
from quantloader.ops.dispatch import packed_linear
from quantloader.ops.formats import PER_CHANNEL
from quantloader.ops.kernels import eager_backend
from quantloader.ops.select import selector, settings
from support.emulator import RTX_40, emulate
from support.forced_kernels import fp8
from support.random_weights import random_weight
from support.small_layer import SMALL, gemm, plain_gpu, replaced, run


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def _last_row_lost(y):
    y[-1] = 0
    return y


@pytest.mark.parametrize("damage", [lambda y: y * 1.06, lambda y: y * torch.nan, _last_row_lost, lambda y: y.float()])
def test_a_wrong_kernel_is_vetoed_until_a_restart(damage, caplog, kernel_calls):
    with plain_gpu() as vendor:
        with gemm(lambda *a, **k: damage(vendor.scaled_mm(*a, **k))):
            run()
        choice = run()
        assert (kernel_calls(), choice.fallback, len(warnings(caplog))) == ({"exact": 2}, True, 1)
        assert "FP8 GEMM is switched off, since it" in choice.reason
        selector.forget()
        assert run().id == "fp8-scaled"


def test_the_check_allows_for_the_short_sums_of_fp8_tensor_cores():
    """They keep 13 bits below the leading one of the largest term, and cut off the rest. K is Wan 14B's longest."""

    def truncating(a, b, scale_a, scale_b, out_dtype):
        vendor.calls.append("truncating")
        total = torch.zeros((len(a), b.shape[1], 1))
        for x, w in zip(a.float().split(16, 1), b.t().float().split(16, 1), strict=True):
            terms = torch.cat([x[:, None] * w, total], 2)
            step = 2.0 ** (terms.abs().amax(2, keepdim=True).frexp().exponent - 14)
            total = terms.div_(step).trunc_().sum(2, keepdim=True) * step
        return (total[..., 0] * scale_a * scale_b).to(out_dtype)

    with plain_gpu(windows=True) as vendor, gemm(truncating):
        assert run(fp8(PER_CHANNEL, (32, 13824))).id == "fp8-scaled"


def test_a_kernel_that_drops_the_bias_fails_its_check():
    with plain_gpu() as vendor, gemm(lambda *a, bias=None, **k: vendor.scaled_mm(*a, **k)):
        assert "was off" in run(replace(SMALL, activations="per-tensor")).reason


def test_a_gpu_that_claims_fp8_and_then_raises_falls_back(tmp_path, caplog):
    refusal = mock.Mock(side_effect=RuntimeError("HIPBLAS_STATUS_NOT_SUPPORTED\nmore"))
    with emulate("gfx1201", triton=False, store=tmp_path), gemm(refusal):
        choices = [run(), run(), run(fp8())]
    assert refusal.call_count == 2  # Once for each shape.
    assert all(choice.id == "exact" and "HIPBLAS_STATUS_NOT_SUPPORTED" in choice.reason for choice in choices)
    assert len(warnings(caplog)) == 1


def _faulty_at(vendor, tokens, fault):
    def gemm(a, *args, **kwargs):
        y = vendor.scaled_mm(a, *args, **kwargs)
        return fault(y) if len(a) == tokens else y

    return gemm


def _refuse(_):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


def test_a_kernel_that_raises_on_its_first_real_call_falls_back_with_one_warning(caplog, kernel_calls):
    with plain_gpu() as vendor, gemm(_faulty_at(vendor, 100, _refuse)):
        choice = [run(tokens=100) for _ in range(2)][-1]
    assert kernel_calls() == {"exact": 2}
    assert (choice.id, choice.fallback) == ("exact", True)
    assert "CUBLAS_STATUS_NOT_SUPPORTED" in choice.reason
    assert len(warnings(caplog)) == 1


def test_a_kernel_that_raises_in_mid_run_stops_that_run_and_not_the_next(kernel_calls):
    with plain_gpu() as vendor, gemm(_faulty_at(vendor, 100, _refuse)):
        run()
        with pytest.raises(RuntimeError, match=r"FP8 GEMM raised .*NOT_SUPPORTED.*Run the workflow again"):
            run(tokens=100)
        run(), run(tokens=100)
    assert kernel_calls() == {"fp8-scaled": 1, "exact": 2}


def test_a_kernel_that_is_wrong_only_at_full_size_fails_its_check():
    with plain_gpu() as vendor, gemm(_faulty_at(vendor, 10 * 131, _last_row_lost)):
        assert "for 1400 tokens was off" in run(tokens=1400).reason


def test_a_kernel_that_is_wrong_only_in_a_wide_layers_last_column_fails_its_check():
    def damaged(*args, **kwargs):
        y = vendor.scaled_mm(*args, **kwargs)
        y[:, 1007:] = 0
        return y

    with plain_gpu() as vendor, gemm(damaged):
        assert "was off" in run(fp8(shape=(1008, 64))).reason


def test_a_kernel_that_is_wrong_only_for_one_token_fails_its_check():
    with plain_gpu() as vendor, gemm(lambda a, *r, **k: vendor.scaled_mm(a, *r, **k) * (len(a) > 1)):
        assert "for 1 token was off" in run().reason


def test_a_callers_mistake_is_not_the_kernels():
    weight, _ = random_weight(SMALL)
    with plain_gpu():
        with pytest.raises(RuntimeError):
            packed_linear(torch.ones(2, 64).bfloat16(), weight, torch.ones(32, device="meta").bfloat16())
        assert run().id == "fp8-scaled"


def test_a_broken_triton_fails_once_and_leaves_the_vendor_gemms(caplog):
    with emulate(RTX_40, windows=True, kitchen_cuda=False):
        broken = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
        with replaced("triton", dequantize=broken):
            choices = [run(), run(fp8((1, 64)))]
    assert [choice.id for choice in choices] == ["fp8-scaled", "exact"]
    assert all("C compiler" in choice.reason and "include and libs" in choice.remedy for choice in choices)
    assert len(warnings(caplog)) == 1


def test_a_wrong_triton_quantizer_leaves_the_gemm_to_torchs():
    def doubled(*args):
        codes, scale, groups = eager_backend.quantize(*args)
        return codes, scale * 2, groups

    with emulate(RTX_40, windows=True, kitchen_cuda=False), replaced("triton", quantize=doubled):
        choice = run()
    assert (choice.id, choice.fallback) == ("fp8-scaled", True)
    assert "FP8 GEMM with Triton is switched off" in choice.reason


def test_a_dequantizer_that_raises_later_falls_back(caplog):
    exact = replace(SMALL, matmul="exact")
    with plain_gpu():
        run(exact)
        with replaced("eager", dequantize=mock.Mock(side_effect=RuntimeError("no kernel image"))):
            assert "no kernel image" in run(exact).reason
    assert len(warnings(caplog)) == 1


OUT_OF_MEMORY = [torch.cuda.OutOfMemoryError("CUDA"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), BaseException("ComfyUI's cancel"), *OUT_OF_MEMORY])
def test_an_interruption_or_a_full_gpu_is_no_veto(error, tmp_path):
    with plain_gpu(store=tmp_path):
        with gemm(mock.Mock(side_effect=error)), pytest.raises(type(error)):
            run()
        assert run().id == "fp8-scaled"
        with gemm(mock.Mock(side_effect=error)), pytest.raises(type(error)):
            run()
        assert run().id == "fp8-scaled"


def test_a_kernel_that_takes_the_device_down_says_how_to_switch_it_off(monkeypatch):
    def poison(*_, **__):
        monkeypatch.setattr(devices, "synchronize", mock.Mock(side_effect=RuntimeError("illegal memory access")))
        raise RuntimeError("illegal memory access")

    with plain_gpu(), gemm(poison), pytest.raises(RuntimeError, match="doctor --disable fp8-scaled"):
        run()


@pytest.mark.parametrize("name", ["switched-off.json", "demoted.json"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"version": 1, "routes": ["fp8-sca',
        "[" * 100_000,
        '{"version": 1, "routes": 3, "gpus": {"emulated sm_89": {"fp8-scaled": 3}}}',
        '{"version": 2, "routes": ["fp8-scaled"], "gpus": {"emulated sm_89": {"fp8-scaled": ["short"]}}}',
    ],
    ids=["empty", "cut", "deep", "types", "newer"],
)
def test_damaged_settings_count_as_absent(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with plain_gpu(store=tmp_path):
        assert run().id == "fp8-scaled"


@pytest.mark.parametrize(
    ("platform", "variable", "tail"),
    [("win32", "LOCALAPPDATA", ""), ("linux", "XDG_CACHE_HOME", ""), ("darwin", "HOME", "Library/Caches")],
)
def test_the_settings_are_in_the_users_cache_folder(platform, variable, tail, tmp_path, monkeypatch):
    monkeypatch.delenv("QUANTLOADER_CACHE")
    for name in (variable, "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    with mock.patch("sys.platform", platform):
        assert settings.folder() == tmp_path / tail / "quantloader"
