"""Which kernel a layer gets on each device, and what the report says of it."""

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
from quantloader.ops.dispatch import packed_linear
from quantloader.ops.formats import PER_CHANNEL
from quantloader.ops.kernels import eager_backend
from quantloader.ops.kernels.call import Call
from quantloader.ops.select import check, selector, settings
from quantloader.ops.select.case import Length
from quantloader.ops.select.table import KERNELS
from quantloader.ops.tensor.layout import wrap
from support.emulator import B200, H100, RTX_20, RTX_30, RTX_40, RTX_50, emulate
from support.forced_kernels import fp8, mxfp8, nvfp4
from support.random_weights import random_weight
from support.reference import relative_error
from support.small_layer import CPU, SMALL, gemm, plain_gpu, replaced, run

SHAPE = (128, 128)
FORMATS = [fp8(block, SHAPE) for block in ((0, 0), PER_CHANNEL, (1, 64), (128, 128))]
FORMATS += [mxfp8(SHAPE), nvfp4(shape=SHAPE)]
NO_KITCHEN = {"kitchen_cuda": False}
BARE = NO_KITCHEN | {"triton": False}


PORTABLE = {"windows": True, "triton": False}
LONG_INPUTS = [
    (RTX_20, {}, "exact " * 6),
    (RTX_30, {}, "int8 " * 6),
    (RTX_30, NO_KITCHEN, "exact " * 6),
    (RTX_40, PORTABLE, "int8 " * 6),
    (RTX_40, NO_KITCHEN, "fp8-rowwise fp8-rowwise fp8-triton fp8-triton expanded-rowwise exact"),
    (RTX_40, BARE | PORTABLE, "fp8-scaled fp8-scaled exact exact expanded exact"),
    (H100, {}, "fp8-rowwise fp8-rowwise exact fp8-tiles expanded-rowwise exact"),
    (H100, {"triton": False}, "fp8-rowwise fp8-rowwise exact fp8-tiles expanded-rowwise exact"),
    (B200, {"triton": False}, "fp8-scaled fp8-scaled exact exact mxfp8 nvfp4"),
    (RTX_50, {}, "int8 int8 int8 int8 int8 nvfp4"),
    (RTX_50, PORTABLE, "int8 int8 int8 int8 mxfp8 nvfp4"),
    (RTX_50, NO_KITCHEN, "fp8-mx fp8-mx fp8-triton fp8-triton mxfp8 nvfp4"),
    ("gfx1201", {}, "fp8-scaled fp8-scaled exact exact expanded exact"),
    ("gfx1100", {}, "exact " * 6),
    ("mps", {}, "exact " * 6),
]


def test_every_row_is_some_layers_first_choice():
    assert {kernel for *_, expected in LONG_INPUTS for kernel in expected.split()} == {*KERNELS, "exact"}


@pytest.mark.parametrize(("gpu", "options", "expected"), LONG_INPUTS)
def test_each_format_gets_the_kernel_that_was_foretold_for_long_inputs(gpu, options, expected, kernel_calls):
    with emulate(gpu, length_limits=(2, 4), **options) as vendor:
        assert [selector.describe(scheme, CPU).id for scheme in FORMATS] == expected.split()
        assert not vendor.calls
        for scheme, kernel in zip(FORMATS, expected.split(), strict=True):
            choice = run(scheme)
            assert (choice.id, kernel_calls()) == (kernel, {kernel: 1})
            assert choice.reason
            assert "switched off" not in choice.reason
            assert choice.fallback == ("CUDA kernels are off" in choice.reason)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_f_linear_reaches_a_gpu_kernel_under_autocast(mode, kernel_calls):
    weight, value = random_weight(fp8(PER_CHANNEL))
    x, bias = torch.randn(2, 3, 192, requires_grad=True), torch.nn.Parameter(torch.zeros(144))
    with plain_gpu(windows=True), mode(), torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, wrap(weight, torch.bfloat16), bias)
    assert kernel_calls() == {"fp8-scaled": 1}
    assert relative_error(y, x.double() @ value.t()) < 0.04


@pytest.mark.parametrize(
    ("gpu", "options", "scheme", "kernel", "reason", "remedy"),
    [
        (RTX_40, BARE | {"windows": True}, fp8((1, 64)), "exact", "Triton is not", "triton-windows==3.8"),
        (RTX_40, BARE, fp8(), "fp8-rowwise", "Triton is not", "pip install"),
        (RTX_50, NO_KITCHEN | {"torch_version": "2.7.1"}, nvfp4(), "exact", "2.7.1 is too old", "2.8 or later"),
        (H100, {"cuda": "12.6"}, FORMATS[3], "exact", "CUDA 12.6", "cu130"),
        (RTX_30, {}, fp8(full_precision=True), "exact", "full precision", "matmul to fast"),
        (RTX_40, {}, fp8(full_precision=True), "exact", "full precision", "matmul to fast"),
        (RTX_30, {"kitchen_cuda": False}, fp8(), "exact", "CUDA kernels are off", "cu130"),
        (RTX_30, {}, fp8(activations="static"), "exact", "no static", ""),
        (RTX_30, {}, fp8(), "int8", "passed", ""),
        (RTX_40, {}, fp8(full_precision=True, matmul="fast"), "int8", "passed", ""),
        (RTX_40, {"triton": False}, fp8(matmul="exact"), "exact", "set to exact", ""),
        (RTX_30, {"triton": False}, fp8(), "int8", "passed", ""),
        ("gfx1100", {}, fp8(matmul="fast"), "exact", "has no fp8-tensor kernel", ""),
    ],
)
def test_the_report_says_why_and_what_would_help(gpu, options, scheme, kernel, reason, remedy):
    with emulate(gpu, length_limits=(2, 4), **options):
        choice = run(scheme)
    assert (choice.id, choice.fallback) == (kernel, bool(remedy))
    assert reason in choice.reason
    assert remedy in choice.remedy


def test_what_only_fast_allows_is_a_tip_and_no_fallback():
    with emulate("gfx1201", length_limits=(2, 4)):
        choice = run(fp8((1, 20)))
        assert (choice.id, choice.fallback) == ("exact", False)
        assert "less accurate" in choice.reason and "matmul to fast" in choice.remedy
        assert run(fp8((1, 20), matmul="fast")).id == "expanded"


def test_with_kitchens_kernels_a_missing_triton_is_only_a_tip():
    with emulate(RTX_50, triton=False, windows=True):
        choice = run(nvfp4())
    assert (choice.id, choice.fallback) == ("nvfp4", False)
    assert "triton-windows" in choice.remedy


def test_the_remedy_names_the_triton_that_this_torch_was_built_for():
    pinned = [found[1] for line in metadata.requires("torch") if (found := re.match(r"triton ?[=~]=(\d+\.\d+)", line))]
    if not pinned or devices.release(torch.__version__) > (2, 14):
        pytest.skip("this build of torch names no Triton, or is newer than any that we know")
    with plain_gpu(torch_version=torch.__version__):
        assert f'"triton-windows=={pinned[0]}.*"' in selector.describe(SMALL, CPU).remedy


def test_a_user_can_switch_a_kernel_off(kernel_calls):
    with emulate(RTX_40, triton=False, windows=True, length_limits=(2, 4)) as vendor:
        settings.store_switched_off({"int8"})
        choice = run()
    assert (kernel_calls(), choice.fallback) == ({"fp8-scaled": 1}, False)
    assert "int8" not in vendor.calls and "doctor --enable int8" in choice.remedy


def test_precise_steps_spare_only_4_bit_inputs(kernel_calls):
    with emulate(RTX_50, triton=False, length_limits=(2, 4)):
        with selector.precise_inputs():
            run(nvfp4()), run(mxfp8(), tokens=3)
        assert kernel_calls() == {"int8": 1, "mxfp8": 1}
        choice = run(nvfp4())
    assert choice.id == "nvfp4" and "in precise steps take rotated INT8" in choice.reason


def test_devices_without_gpu_kernels():
    assert run(replace(SMALL, full_precision=True)).id == "cpu"
    assert run(replace(SMALL, matmul="exact")).id == "exact"
    assert "no such GPU" in selector.describe(SMALL, torch.device("cuda", 99)).reason
    assert selector.describe(SMALL, torch.device("meta")).id == "exact"


def test_a_float64_input_is_reported():
    with plain_gpu():
        choice = run(dtype=torch.float64)
        assert (choice.id, choice.fallback) == ("exact", True)
        assert "float64" in choice.reason
        choice = run(tokens=200)
        assert choice.id == "fp8-scaled"
        assert "float64 inputs of under 128 tokens take dequantize" in choice.reason


@pytest.mark.parametrize(
    ("gpu", "scheme", "expected"),
    [
        (RTX_30, SMALL, "exact int8 int8 int8"),
        (RTX_40, SMALL, "fp8-scaled fp8-scaled fp8-scaled int8"),
        (RTX_40, nvfp4(shape=(32, 64)), "exact int8 int8 int8"),
        (RTX_50, SMALL, "fp8-mx fp8-mx fp8-mx int8"),
    ],
)
def test_a_samples_length_picks_the_row(gpu, scheme, expected, kernel_calls):
    with emulate(gpu, **PORTABLE):
        for tokens, kernel in zip((127, 128, 2047, 2048), expected.split(), strict=True):
            choice = run(scheme, tokens)
            assert kernel_calls() == {kernel: 1}
    assert choice.id == "int8" and "inputs of under 128 tokens take" in choice.reason


def test_a_short_input_on_the_exact_kernel_is_no_fallback():
    with emulate(RTX_30, triton=False):
        choice = run()
    assert (choice.id, choice.fallback) == ("exact", False)
    assert "no quantized kernel is faster for inputs of under 128 tokens" in choice.reason


def test_a_demotion_holds_for_its_gpu_and_its_length_alone(tmp_path, kernel_calls):
    with plain_gpu(store=tmp_path, length_limits=(2, 4)):
        settings.store_demotions(devices.identify(CPU), {"int8": [Length.MEDIUM]})
        choice = run(nvfp4(), tokens=3)
        run(nvfp4())
    assert kernel_calls() == {"exact": 1, "int8": 1}
    assert "has demoted the rotated INT8" in choice.reason and "--reset" in choice.remedy and not choice.fallback
    with emulate(RTX_30, triton=False, store=tmp_path, length_limits=(2, 4)):
        assert run(nvfp4(), tokens=3).id == "int8"


def test_the_released_file_of_switched_off_kernels_is_read(tmp_path):
    (tmp_path / "switched-off.json").write_text(json.dumps({"version": 1, "routes": ["fp8-triton-mx", "fp8-scaled"]}))
    with plain_gpu(store=tmp_path):
        assert run().id == "exact"


def test_a_run_stores_nothing(tmp_path):
    with plain_gpu(store=tmp_path):
        run()
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not hasattr(torch.backends.cuda.matmul, "allow_fp16_accumulation"), reason="needs torch 2.7")
def test_rows_that_only_match_fp16_accumulation_are_skipped_while_that_is_on(request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    for is_on, expected in ((True, ["exact", "exact"]), (False, ["fp8-triton", "expanded"])):
        torch.backends.cuda.matmul.allow_fp16_accumulation = is_on
        with emulate(RTX_40, windows=True, kitchen_cuda=False, length_limits=(2, 4)):
            assert [run(scheme, dtype=torch.float16).id for scheme in (fp8((1, 64)), mxfp8())] == expected


@pytest.mark.parametrize("name", ["linear", "dequantize"])
def test_torch_compile_never_traces_a_check_or_a_kernel(name):
    """When Dynamo gives up on a frame, it still compiles the functions that the frame calls."""
    graphs, weight = [], random_weight(SMALL)[0]
    arguments = (torch.ones(4, 64), weight, None) if name == "linear" else (weight, torch.float32)
    if name == "linear":
        arguments = Call(*arguments, weight.qdata), 4
    skipped = torch.compiler.disable(lambda: getattr(selector, name)(*arguments), recursive=False)
    with plain_gpu():
        torch.compile(lambda: skipped(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert not graphs


def test_the_check_leaves_the_rng_alone():
    state = torch.get_rng_state()
    with plain_gpu() as vendor:
        run()
    assert len(vendor.calls) == 4
    assert torch.equal(state, torch.get_rng_state())


def test_nothing_is_checked_while_a_cuda_graph_is_recorded():
    with plain_gpu() as vendor:
        with mock.patch.object(devices, "is_capturing", return_value=True):
            choice = run()
            selector.dequantize(random_weight(SMALL)[0], torch.float16)
        assert (choice.id, choice.fallback, vendor.calls) == ("exact", True, [])
        assert "CUDA graph" in run().reason  # Or the steps after the recording would take another kernel.
        selector.forget()
        assert run().id == "fp8-scaled"
        with mock.patch.object(devices, "is_capturing", return_value=True):
            assert run().id == "fp8-scaled"


def test_threads_share_one_check(kernel_calls):
    weight, _ = random_weight(SMALL)
    barrier = threading.Barrier(6)

    def work():
        barrier.wait()
        packed_linear(torch.ones(2, 64), weight, None)

    with plain_gpu(), mock.patch.object(check, "check_kernel", wraps=check.check_kernel) as checks:
        threads = [threading.Thread(target=work) for _ in range(barrier.parties)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (checks.call_count, kernel_calls()) == (1, {"fp8-scaled": 6})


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
        plain_gpu() as vendor,
        mock.patch.object(devices, "activate", activate),
        replaced("eager", dequantize=guarded(eager_backend.dequantize)),
        gemm(guarded(vendor.scaled_mm)),
    ):
        assert [run().id, run(replace(SMALL, matmul="exact")).id] == ["fp8-scaled", "exact"]


def test_real_gpus_are_told_apart():
    def identified(hip, **properties):
        properties = mock.Mock(**properties)
        properties.name = "a GPU"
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
                y = packed_linear(torch.eye(128), weight, None)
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
    with emulate(RTX_30, triton=False, length_limits=(2, 4)), torch.no_grad():
        compiled(x, weight)
    assert kernel_calls() == {"int8": 1}
    assert any(getattr(value, "dtype", None) == torch.uint8 for value in values)
    assert not any(map(_is_fp8, values))


def test_an_inner_pause_of_dynamic_vram_holds_whatever_came_before_and_does_not_end_the_outer_one(monkeypatch):
    class Pause:
        is_on = False

        def __enter__(self):
            Pause.is_on = True

        def __exit__(self, *_):
            Pause.is_on = False

    monkeypatch.setitem(sys.modules, "comfy_kitchen.allocation", mock.Mock(allocation_context=Pause))
    with devices.lasting_allocations():
        with Pause():  # As kitchen does for its workspace.
            pass
        with devices.lasting_allocations():
            assert Pause.is_on
        assert Pause.is_on
    assert not Pause.is_on
