"""What happens when a kernel is wrong, raises or kills the process, and when the store of verdicts is damaged."""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch

from quantloader.ops import devices
from quantloader.ops.formats import PER_CHANNEL
from quantloader.ops.kernels import torch_backend
from quantloader.ops.select import selector, timing, verdicts
from support.emulator import RTX_40, emulate
from support.forced_routes import fp8
from support.random_weights import random_weight
from support.small_layer import CPU, SMALL, gemm, plain_card, replaced, run


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def _last_row_lost(y):
    y[-1] = 0
    return y


@pytest.mark.parametrize("damage", [lambda y: y * 1.06, lambda y: y * torch.nan, _last_row_lost, lambda y: y.float()])
def test_a_wrong_kernel_is_switched_off_for_good(damage, tmp_path, caplog, kernel_calls):
    with plain_card(store=tmp_path) as vendor, gemm(lambda *a, **k: damage(vendor.scaled_mm(*a, **k))):
        run()
    assert len(warnings(caplog)) == 1
    with plain_card(store=tmp_path):
        choice = run()
    assert kernel_calls() == {"exact": 2}
    assert choice.fallback
    assert "failed its check" in choice.reason
    assert "doctor --reset" in choice.remedy
    assert str(tmp_path) in choice.remedy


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

    with plain_card(windows=True) as vendor, gemm(truncating):
        assert run(fp8(PER_CHANNEL, (32, 13824))).route == "fp8-scaled"


def test_a_kernel_that_drops_the_bias_fails_its_check():
    with plain_card() as vendor, gemm(lambda *a, bias=None, **k: vendor.scaled_mm(*a, **k)):
        assert "failed its check" in run().reason


def test_a_card_that_claims_fp8_and_then_raises_falls_back(tmp_path, caplog):
    refusal = mock.Mock(side_effect=RuntimeError("HIPBLAS_STATUS_NOT_SUPPORTED\nmore"))
    with emulate("gfx1201", triton=False, store=tmp_path), gemm(refusal):
        choices = [run(), run(), run(fp8())]
    assert refusal.call_count == 2  # Once for each shape.
    assert all(choice.route == "exact" and "HIPBLAS_STATUS_NOT_SUPPORTED" in choice.reason for choice in choices)
    assert len(warnings(caplog)) == 1
    with emulate("gfx1201", triton=False, store=tmp_path):
        assert "HIPBLAS" in selector.describe(SMALL, CPU).reason
        assert run().route == "fp8-scaled"  # The cause has gone, and nobody had to reset anything.


def _short_only(vendor, fault):
    def gemm(a, *args, **kwargs):
        y = vendor.scaled_mm(a, *args, **kwargs)
        return fault(y) if len(a) > 200 else y

    return gemm


def _refuse(_):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


def test_a_kernel_that_raises_on_its_first_real_call_falls_back_with_one_warning(caplog, kernel_calls):
    with plain_card() as vendor, gemm(_short_only(vendor, _refuse)):
        choice = [run(tokens=300) for _ in range(2)][-1]
    assert kernel_calls() == {"exact": 2}
    assert (choice.route, choice.fallback) == ("exact", True)
    assert "CUBLAS_STATUS_NOT_SUPPORTED" in choice.reason
    assert len(warnings(caplog)) == 1


def test_a_kernel_that_raises_in_mid_run_stops_that_run_and_not_the_next(kernel_calls):
    with plain_card() as vendor, gemm(_short_only(vendor, _refuse)):
        run()
        with pytest.raises(RuntimeError, match=r"FP8 GEMM raised .*NOT_SUPPORTED.*Run the workflow again"):
            run(tokens=300)
        run(), run(tokens=300)
    assert kernel_calls() == {"fp8-scaled": 1, "exact": 2}


def test_a_kernel_that_is_wrong_only_at_full_size_fails_its_check():
    with plain_card(speedups="timed") as vendor, gemm(_short_only(vendor, _last_row_lost)):
        assert "for 512 tokens was off" in run().reason


def test_a_kernel_that_is_wrong_only_for_one_token_fails_its_check():
    with plain_card() as vendor, gemm(lambda a, *r, **k: vendor.scaled_mm(a, *r, **k) * (len(a) > 1)):
        assert "failed its check" in run().reason


def test_a_callers_mistake_is_not_the_kernels():
    weight, _ = random_weight(SMALL)
    with plain_card():
        with pytest.raises(RuntimeError):
            selector.linear(torch.ones(2, 64).bfloat16(), weight, torch.ones(32, device="meta").bfloat16())
        assert run().route == "fp8-scaled"


def test_a_broken_triton_fails_once_and_leaves_the_vendor_gemms(caplog):
    with emulate(RTX_40, windows=True, kitchen_cuda=False):
        broken = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
        with replaced("triton", dequantize=broken):
            choices = [run(), run(fp8((1, 64)))]
    assert [choice.route for choice in choices] == ["fp8-scaled", "exact"]
    assert all("C compiler" in choice.reason and "include and libs" in choice.remedy for choice in choices)
    assert len(warnings(caplog)) == 1


def test_a_wrong_triton_quantizer_leaves_the_gemm_to_torchs():
    def doubled(*args):
        codes, scale, groups = torch_backend.quantize(*args)
        return codes, scale * 2, groups

    with emulate(RTX_40, windows=True, kitchen_cuda=False), replaced("triton", quantize=doubled):
        choice = run()
    assert (choice.route, choice.fallback) == ("fp8-scaled", True)
    assert "with Triton failed its check" in choice.reason


def test_a_dequantizer_that_raises_later_falls_back(caplog):
    exact = replace(SMALL, matmul="exact")
    with plain_card():
        run(exact)
        with replaced("kitchen", dequantize=mock.Mock(side_effect=RuntimeError("no kernel image"))):
            assert "no kernel image" in run(exact).reason
    assert len(warnings(caplog)) == 1


OUT_OF_MEMORY = [torch.cuda.OutOfMemoryError("CUDA"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), BaseException("ComfyUI's cancel"), *OUT_OF_MEMORY])
def test_an_interruption_or_a_full_card_is_no_verdict(error, tmp_path):
    with plain_card(store=tmp_path):
        with gemm(mock.Mock(side_effect=error)), pytest.raises(type(error)):
            run()
        assert not list(tmp_path.glob("*.running"))
        assert run().route == "fp8-scaled"
        with gemm(mock.Mock(side_effect=error)), pytest.raises(type(error)):
            run()
        assert run().route == "fp8-scaled"


def test_a_timing_that_runs_out_of_memory_changes_no_route(kernel_calls):
    with plain_card(), mock.patch.object(timing, "contest", side_effect=OUT_OF_MEMORY[0]) as contest:
        choice = [run() for _ in range(9)][-1]
    assert (contest.call_count, kernel_calls()) == (1, {"fp8-scaled": 9})
    assert "too little free memory" in choice.reason


def test_a_kernel_that_takes_the_device_down_stays_off(tmp_path):
    def poison(*_, **__):
        patch.setattr(devices, "synchronize", mock.Mock(side_effect=RuntimeError("illegal memory access")))
        raise RuntimeError("illegal memory access")

    with pytest.MonkeyPatch.context() as patch, plain_card(store=tmp_path), gemm(poison):
        run()
    with plain_card(store=tmp_path):
        assert "crashed" in run(fp8()).reason


CHILD = """
import os, sys, threading, torch
from quantloader.ops.select import routes
from support.emulator import emulate
from support.forced_routes import fp8
from support.random_weights import random_weight

inside = threading.Event()
def hang(*args, **kwargs):
    inside.set()
    threading.Event().wait()

with emulate((8, 9), triton=False, windows=True, store=sys.argv[1]):
    torch._scaled_mm = hang
    threading.Thread(target=routes.prepare, args=(random_weight(fp8())[0], torch.bfloat16), daemon=True).start()
    assert inside.wait(60)
    routes._lock = threading.RLock()  # Lets this thread leave the emulation while the other hangs.
    if sys.argv[2] == "killed":
        os._exit(7)
    raise KeyboardInterrupt
"""


@pytest.mark.parametrize(("ending", "route"), [("killed", "exact"), ("ctrl-c", "fp8-scaled")])
def test_a_process_that_ends_during_a_check(ending, route, tmp_path, run_python):
    result = run_python("-c", CHILD, tmp_path, ending)
    assert result.returncode == 7 if ending == "killed" else result.stderr.rstrip().endswith("KeyboardInterrupt")
    with plain_card(store=tmp_path):
        assert ("crashed" in selector.describe(SMALL, CPU).reason) == (ending == "killed")
        choice = run()
        assert choice.route == route
        assert ("the process ended during its check" in choice.reason) == (ending == "killed")
        verdicts.reset()
    with plain_card(store=tmp_path):
        assert run().route == "fp8-scaled"


def test_the_marker_of_a_living_process_is_no_crash():
    with plain_card():
        card = devices.identify(CPU)
        theirs = verdicts.Store(card)
        with theirs.exclusive(), theirs.marked("fp8-scaled"):
            assert verdicts.Store(card).get("fp8-scaled") is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-40],
        lambda text: "[" * 100_000,
        lambda text: '{"version": 1, "verdicts": {"fp8-scaled": 3, "torch": {"state": "lost"}}}',
        lambda text: text.replace("0.5", "NaN"),
        lambda text: text.replace("0.5,", ""),
        lambda text: text.replace('"version": 1', '"version": 2'),
    ],
)
def test_a_damaged_store_is_rebuilt(damage, tmp_path):
    with plain_card(store=tmp_path, speedups={"fp8-scaled": (0.5, 0.5, 0.5)}):
        run()
    (path,) = tmp_path.glob("*.json")
    path.write_text(damage(path.read_text()))
    path.with_suffix(".running").write_bytes(b"\xff\x00")
    with plain_card(store=tmp_path):
        assert run().route == "fp8-scaled"
    assert "2.0" in path.read_text()


def test_a_store_that_cannot_be_written_is_harmless(tmp_path):
    (tmp_path / "file").touch()
    with plain_card(store=tmp_path / "file" / "cache") as vendor:
        assert run().route == "fp8-scaled"
        vendor.calls.clear()
        run()
    assert len(vendor.calls) == 1


@pytest.mark.parametrize(
    ("platform", "variable", "tail"),
    [("win32", "LOCALAPPDATA", ""), ("linux", "XDG_CACHE_HOME", ""), ("darwin", "HOME", "Library/Caches")],
)
def test_the_store_is_in_the_users_cache_folder(platform, variable, tail, tmp_path, monkeypatch):
    monkeypatch.delenv("QUANTLOADER_CACHE")
    for name in (variable, "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    with mock.patch("sys.platform", platform):
        assert verdicts.folder() == tmp_path / tail / "quantloader"
