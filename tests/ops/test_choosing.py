"""Which route a layer gets on each device, and what the report says of it."""

import json
import re
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quantloader.ops import devices
from quantloader.ops.formats import PER_CHANNEL
from quantloader.ops.kernels import kitchen_backend
from quantloader.ops.select import selector, settings, timing, trials, verdicts
from quantloader.ops.tensor.layout import wrap
from support.emulator import B200, H100, RTX_20, RTX_30, RTX_40, RTX_50, emulate
from support.forced_routes import fp8, mxfp8, nvfp4
from support.random_weights import random_weight
from support.reference import relative_error
from support.small_layer import CPU, SMALL, gemm, plain_card, replaced, run

SHAPE = (128, 128)
FORMATS = [fp8(block, SHAPE) for block in ((0, 0), PER_CHANNEL, (1, 64), (128, 128))]
FORMATS += [mxfp8(SHAPE), nvfp4(shape=SHAPE)]
NO_KITCHEN = {"kitchen_cuda": False}
BARE = NO_KITCHEN | {"triton": False}


@pytest.mark.parametrize(
    ("card", "options", "expected"),
    [
        (RTX_20, {}, "exact " * 6),
        (RTX_30, {}, "int8 " * 6),
        (RTX_30, {"kitchen_cuda": False}, "exact " * 6),
        (RTX_40, {"windows": True, "triton": False}, "int8 " * 6),
        (RTX_40, NO_KITCHEN, "fp8-rowwise fp8-rowwise fp8-triton fp8-triton expanded-rowwise expanded-rowwise"),
        (RTX_40, NO_KITCHEN | {"windows": True}, "fp8-scaled fp8-scaled fp8-triton fp8-triton expanded expanded"),
        (H100, {}, "fp8-rowwise fp8-rowwise fp8-triton fp8-tiles expanded-rowwise expanded-rowwise"),
        (H100, {"triton": False}, "fp8-scaled fp8-rowwise int8 fp8-tiles expanded-rowwise expanded-rowwise"),
        (B200, {}, "fp8-scaled fp8-scaled fp8-triton fp8-triton mxfp8 nvfp4"),
        (RTX_50, {}, "fp8-mx int8 int8 int8 mxfp8 nvfp4"),
        (RTX_50, {"windows": True, "triton": False}, "int8 int8 int8 int8 mxfp8 nvfp4"),
        (RTX_50, NO_KITCHEN, "fp8-mx fp8-triton-mx fp8-triton-mx fp8-triton-mx mxfp8 nvfp4"),
        ("gfx1201", {}, "fp8-scaled fp8-scaled fp8-triton fp8-triton expanded expanded"),
        ("gfx1100", {}, "exact " * 6),
        ("mps", {}, "exact " * 6),
    ],
)
def test_each_format_gets_the_route_that_was_foretold_for_long_inputs(card, options, expected, kernel_calls):
    with emulate(card, length_limits=(2, 4), **options) as vendor:
        assert [selector.describe(scheme, CPU).route for scheme in FORMATS] == expected.split()
        assert not vendor.calls
        for scheme, route in zip(FORMATS, expected.split(), strict=True):
            choice = run(scheme)
            assert (choice.route, kernel_calls()) == (route, {route: 1})
            assert choice.reason
            assert "switched off" not in choice.reason
            assert choice.fallback == ("CUDA kernels are off" in choice.reason)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_f_linear_reaches_a_gpu_route_under_autocast(mode, kernel_calls):
    weight, value = random_weight(fp8(PER_CHANNEL))
    x, bias = torch.randn(2, 3, 192, requires_grad=True), torch.nn.Parameter(torch.zeros(144))
    with plain_card(windows=True), mode(), torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, wrap(weight, torch.bfloat16), bias)
    assert kernel_calls() == {"fp8-scaled": 1}
    assert relative_error(y, x.double() @ value.t()) < 0.04


@pytest.mark.parametrize(
    ("card", "options", "scheme", "route", "reason", "remedy"),
    [
        (RTX_40, BARE | {"windows": True}, fp8((1, 64)), "exact", "Triton is not", "triton-windows==3.8"),
        (RTX_40, BARE, fp8(), "fp8-scaled", "Triton is not", "pip install"),
        (RTX_50, NO_KITCHEN | {"torch_version": "2.7.1"}, nvfp4(), "expanded", "2.7.1 is too old", "2.8 or later"),
        (H100, {"cuda": "12.6"}, FORMATS[3], "fp8-triton", "CUDA 12.6", "cu130"),
        (RTX_30, {}, fp8(full_precision=True), "exact", "full precision", "matmul to fast"),
        (RTX_40, {}, fp8(full_precision=True), "exact", "full precision", "matmul to fast"),
        (RTX_30, {"kitchen_cuda": False}, fp8(), "exact", "CUDA kernels are off", "cu130"),
        (RTX_30, {}, fp8(activations="static"), "exact", "no static", "per-token"),
        (RTX_30, {}, fp8(), "int8", "passed", ""),
        (RTX_40, {}, fp8(full_precision=True, matmul="fast"), "fp8-rowwise", "passed", ""),
        (RTX_40, {"triton": False}, fp8(matmul="exact"), "exact", "set to exact", ""),
        (RTX_30, {"triton": False}, fp8(), "int8", "passed", ""),
        ("gfx1100", {}, fp8(matmul="fast"), "exact", "has no fp8-tensor kernel", ""),
    ],
)
def test_the_report_says_why_and_what_would_help(card, options, scheme, route, reason, remedy):
    with emulate(card, **options):
        choice = run(scheme)
    assert (choice.route, choice.fallback) == (route, bool(remedy))
    assert reason in choice.reason
    assert remedy in choice.remedy


def test_what_only_fast_allows_is_a_tip_and_no_fallback():
    with emulate("gfx1201"):
        choice = run(fp8((1, 20)))
        assert (choice.route, choice.fallback) == ("exact", False)
        assert "less accurate" in choice.reason and "matmul to fast" in choice.remedy
        assert run(fp8((1, 20), matmul="fast")).route == "expanded"


@pytest.mark.parametrize(("card", "without_int8"), [(RTX_30, "exact"), (RTX_40, "fp8-scaled")])
def test_a_layer_on_int8_says_that_it_may_lose_detail_and_its_remedy_works(card, without_int8, kernel_calls):
    with emulate(card, windows=True, length_limits=(2, 4)):
        foretold = selector.describe(fp8(), CPU)
        for choice in (foretold, run(fp8())):
            assert (choice.route, choice.fallback) == ("int8", False)
            assert "lose more detail" in choice.reason and "activations set to per-tensor" in choice.remedy
        assert kernel_calls() == {"int8": 1}

        assert "lose more detail" not in run(fp8(activations="per-tensor")).reason
        assert kernel_calls() == {without_int8: 1}


def test_with_kitchens_kernels_a_missing_triton_is_only_a_tip():
    with emulate(RTX_50, triton=False, windows=True):
        choice = run(nvfp4())
    assert (choice.route, choice.fallback) == ("nvfp4", False)
    assert "triton-windows" in choice.remedy


def test_the_remedy_names_the_triton_that_this_torch_was_built_for():
    pinned = [found[1] for line in metadata.requires("torch") if (found := re.match(r"triton ?[=~]=(\d+\.\d+)", line))]
    if not pinned or devices.release(torch.__version__) > (2, 14):
        pytest.skip("this build of torch names no Triton, or is newer than any that we know")
    with plain_card(torch_version=torch.__version__):
        assert f'"triton-windows=={pinned[0]}.*"' in selector.describe(SMALL, CPU).remedy


def test_a_user_can_switch_a_route_off(kernel_calls):
    with emulate(RTX_40, triton=False, windows=True, length_limits=(2, 4)) as vendor:
        settings.store_switched_off({"int8"})
        choice = run()
    assert (kernel_calls(), choice.fallback) == ({"fp8-scaled": 1}, False)
    assert "int8" not in vendor.calls and "doctor --enable int8" in choice.remedy


def test_precise_steps_spare_only_4_bit_inputs(kernel_calls):
    with emulate(RTX_50, triton=False, length_limits=(2, 4)):
        with selector.precise_inputs():
            run(nvfp4()), run(mxfp8())
        assert kernel_calls() == {"int8": 1, "mxfp8": 1}
        choice = run(nvfp4())
    assert choice.route == "nvfp4" and "in precise steps take rotated INT8" in choice.reason


def test_devices_without_gpu_kernels():
    assert run(replace(SMALL, full_precision=True)).route == "cpu"
    assert run(replace(SMALL, matmul="exact")).route == "exact"
    assert "no such GPU" in selector.describe(SMALL, torch.device("cuda", 99)).reason
    assert selector.describe(SMALL, torch.device("meta")).route == "exact"


def test_a_float64_input_is_reported():
    with plain_card():
        choice = run(dtype=torch.float64)
        assert (choice.route, choice.fallback) == ("exact", True)
        assert "float64" in choice.reason
        choice = run(tokens=200)
        assert choice.route == "fp8-scaled"
        assert "float64 inputs of under 128 tokens take dequantize" in choice.reason


def test_each_size_class_gets_its_fastest_route_from_one_timing(kernel_calls):
    speedups = {"fp8-mx": (0.7, 1.92, 2.6), "fp8-scaled": (1.05, 1.9, 2.5)}
    with emulate(RTX_50, **BARE, speedups=speedups):
        assert "clearly faster" in run(tokens=127).reason
        assert kernel_calls() == {"exact": 1}
        with mock.patch.object(trials, "linear_fault", side_effect=AssertionError) as check:
            run(tokens=128)
            assert kernel_calls() == {"fp8-scaled": 1}
            choice = run(tokens=2048)
            assert kernel_calls() == {"fp8-mx": 1}
    assert not check.called
    assert choice.route == "fp8-mx"
    assert "under 128 tokens take dequantize" in choice.reason


def test_a_kernel_that_is_no_faster_points_to_one_that_may_be():
    with emulate("gfx1201", speedups={"fp8-triton": (0.4, 0.6, 0.7)}):
        choice = run(fp8((1, 64)))
    assert (choice.route, choice.fallback) == ("exact", False)
    assert "clearly faster" in choice.reason
    assert "matmul to fast" in choice.remedy


def test_all_routes_are_timed_against_one_baseline():
    clock = [0.0]

    def costing(seconds):
        return lambda x, *_: clock.__setitem__(0, clock[0] + seconds(len(x)))

    candidates = {"fixed cost": costing(lambda m: 256 + m / 2), "slower": costing(lambda m: 4 * m)}
    with mock.patch.object(timing.time, "perf_counter", lambda: clock[0]):
        found = timing.contest(candidates, costing(float), random_weight(SMALL)[0], torch.half, [32, 512, 16384])
    assert found == {"fixed cost": (0.118, 1.0, 1.939), "slower": (0.25, 0.25, 0.25)}


def test_a_full_card_is_not_timed_and_keeps_its_route(tmp_path, kernel_calls):
    options = {"triton": False, "windows": True, "store": tmp_path, "speedups": {"int8": (1, 1, 1)}}
    with emulate(RTX_40, **options):
        with mock.patch.object(devices, "free_bytes", lambda _: 1e5):
            choice = run(tokens=2048)
        run(tokens=2048), run(tokens=8)
    assert kernel_calls() == {"int8": 2, "fp8-scaled": 1}
    assert "too little free memory" in choice.reason and not choice.fallback
    with emulate(RTX_40, **options):  # Nothing was kept of it.
        assert run(tokens=2048).route == "fp8-scaled"


@pytest.mark.skipif(not hasattr(torch.backends.cuda.matmul, "allow_fp16_accumulation"), reason="needs torch 2.7")
def test_a_timing_against_fp16_accumulation_holds_only_while_that_is_on(tmp_path, request):
    speedups = {"fp8-scaled": (1, 1, 1)}
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    with plain_card(store=tmp_path, speedups=speedups):
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        assert run(dtype=torch.float16).route == "exact"
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
        speedups["fp8-scaled"] = (2, 2, 2)
        assert run(dtype=torch.float16).route == "fp8-scaled"
    with plain_card(store=tmp_path):
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        assert run(dtype=torch.float16).route == "exact"


@pytest.mark.parametrize("name", ["linear", "dequantize"])
def test_torch_compile_never_traces_a_check_or_a_kernel(name):
    """When Dynamo gives up on a frame, it still compiles the functions that the frame calls."""
    graphs, weight = [], random_weight(SMALL)[0]
    arguments = (torch.ones(4, 64), weight, None) if name == "linear" else (weight, torch.float32)
    skipped = torch.compiler.disable(lambda: getattr(selector, name)(*arguments), recursive=False)
    with plain_card():
        torch.compile(lambda: skipped(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert not graphs


def test_verdicts_outlive_the_process_but_not_the_libraries(tmp_path):
    slower = {"fp8-scaled": (0.5, 0.5, 0.5)}
    with plain_card(store=tmp_path, speedups=slower):
        assert run(dtype=torch.float16).route == "exact"
    with plain_card(store=tmp_path) as vendor:
        assert "clearly faster" in selector.describe(SMALL, CPU).reason
        assert run(dtype=torch.float16).route == "exact"
        assert not vendor.calls
    with plain_card(store=tmp_path, torch_version="2.15.0"):
        assert run(dtype=torch.float16).route == "fp8-scaled"
    assert {json.loads(path.read_text())["version"] for path in tmp_path.glob("*.json")} == {1}


def test_the_check_leaves_the_rng_alone():
    state = torch.get_rng_state()
    with plain_card(speedups="timed") as vendor:
        selector.prepare(random_weight(SMALL)[0], torch.float32)
    assert len(vendor.calls) > 10
    assert torch.equal(state, torch.get_rng_state())


def test_nothing_is_checked_while_a_cuda_graph_is_recorded():
    with plain_card() as vendor:
        with mock.patch.object(devices, "is_capturing", return_value=True):
            choice = run()
            selector.dequantize(random_weight(SMALL)[0], torch.float16)
        assert (choice.route, choice.fallback, vendor.calls) == ("exact", True, [])
        assert not list(verdicts.folder().iterdir())
        assert "CUDA graph" in run().reason  # Or the steps after the recording would take another route.
        selector.forget()
        assert run().route == "fp8-scaled"
        with mock.patch.object(devices, "is_capturing", return_value=True):
            assert run().route == "fp8-scaled"


def test_threads_share_one_check(kernel_calls):
    weight, _ = random_weight(SMALL)
    barrier = threading.Barrier(6)

    def work():
        barrier.wait()
        selector.linear(torch.ones(2, 64), weight, None)

    with plain_card(), mock.patch.object(trials, "linear_fault", wraps=trials.linear_fault) as check:
        threads = [threading.Thread(target=work) for _ in range(barrier.parties)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (check.call_count, kernel_calls()) == (2, {"fp8-scaled": 6})  # INT8 is the other.


def test_every_kernel_runs_with_its_tensors_device_current():
    active = []

    @contextmanager
    def activate(device):
        active.append(device)
        yield
        active.pop()

    def guarded(function):
        return lambda *args, **kwargs: function(*args, **kwargs) if active else pytest.fail("on the wrong device")

    with (
        plain_card() as vendor,
        mock.patch.object(devices, "activate", activate),
        replaced("kitchen", dequantize=guarded(kitchen_backend.dequantize)),
        gemm(guarded(vendor.scaled_mm)),
    ):
        assert [run().route, run(replace(SMALL, matmul="exact")).route] == ["fp8-scaled", "exact"]


def test_real_cards_are_told_apart():
    def identified(hip, **properties):
        properties = mock.Mock(**properties)
        properties.name = "a card"
        cuda = {"is_available": lambda: True, "device_count": lambda: 2, "get_device_properties": lambda _: properties}
        with mock.patch.multiple(torch.cuda, **cuda), mock.patch.object(torch.version, "hip", hip):
            return devices.identify.__wrapped__(torch.device("cuda", 1))

    assert identified(None, major=12, minor=0).family == "blackwell-geforce"
    assert identified(None, major=8, minor=6).family == ""
    # ROCm reports RDNA4 as capability 12.0 and RDNA3 as 11.0, which are not Blackwell.
    assert identified("7.0", major=12, minor=0, gcnArchName="gfx1201:xnack-").family == "amd"
    assert identified("7.0", major=11, minor=0, gcnArchName="gfx1100").family == ""


def _is_fp8(value):
    dtype = getattr(value, "dtype", value)
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1


@pytest.mark.parametrize("kind", ["mps", "privateuseone"])
def test_apple_and_directml_never_see_an_fp8_tensor(kind, kernel_calls):
    class NoFP8(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            assert not any(map(_is_fp8, tree_leaves((args, kwargs, result)))), op
            return result

    with emulate(kind):
        for scheme in [*FORMATS, fp8(codes="e5m2", shape=SHAPE)]:
            weight, value = random_weight(scheme)
            selector.dequantize(weight, torch.float32)  # The tables are made once, on the CPU, and then moved.
            with NoFP8():
                y = selector.linear(torch.eye(128), weight, None)
            assert relative_error(y, value.t()) < 1e-6
    assert kernel_calls() == {"exact": 7}


def test_the_graph_that_ampere_compiles_holds_no_fp8(kernel_calls):
    from torch._dynamo.backends.common import aot_autograd

    values = []

    def compiler(graph, _):
        values.extend(tree_leaves([(node.meta.get("val"), node.args, node.kwargs) for node in graph.graph.nodes]))
        return graph

    weight, x = wrap(random_weight(fp8((1, 64)))[0], torch.bfloat16), torch.randn(4, 192).bfloat16()
    compiled = torch.compile(
        lambda x, w: F.linear(x, w) + w.dequantize().sum(), backend=aot_autograd(fw_compiler=compiler), fullgraph=True
    )
    with emulate(RTX_30, triton=False), torch.no_grad():
        compiled(x, weight)
    assert kernel_calls() == {"int8": 1}
    assert any(getattr(value, "dtype", None) == torch.uint8 for value in values)
    assert not any(map(_is_fp8, values))


def test_an_inner_pause_of_dynamic_vram_does_not_end_the_outer_one(monkeypatch):
    events = []

    @contextmanager
    def pause():
        events.append("pause")
        yield
        events.append("resume")

    monkeypatch.setitem(sys.modules, "comfy_kitchen.allocation", mock.Mock(allocation_context=pause))
    with devices.lasting_allocations():
        with devices.lasting_allocations():
            pass
        events.append("work")
    assert events == ["pause", "work", "resume"]
