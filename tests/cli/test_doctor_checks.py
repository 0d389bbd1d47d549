"""What a worker of `doctor --full` passes and what it catches, in this process."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from quantloader.cli import stock
from quantloader.cli.doctor import full, report, worker
from quantloader.ops import devices
from quantloader.ops.select import table
from support.doctor_worker import LONG, MEDIUM, SHAPE, planted_gpu
from support.emulator import B200, H100, RTX_30, RTX_40, RTX_50

CPU = torch.device("cpu")


def examined(kernel):
    return worker.examine(worker.Row(kernel, "eager", "fp8-channel", SHAPE, "bf16", "auto", (LONG,)), CPU)


def planned(backends=("eager",), activations="auto"):
    groups = (full.plan_rows(each, CPU, backends, ("bf16", "fp16"), activations) for each in ("exact", *table.KERNELS))
    return [row for group in groups for row in group if row.state == "cut"]


def test_every_kernel_of_the_table_has_rows_on_some_gpu():
    found = set()
    for capability in (RTX_30, RTX_40, RTX_50, H100, B200):
        with planted_gpu(capability):
            found |= {row.kernel for row in planned(("triton", "eager"))}
    assert found == {"exact", *table.KERNELS}


def test_the_sizes_are_those_of_a_real_model():
    assert (13824, 5120) in full.SHAPES and (5120, 13824) in full.SHAPES and max(full.GPU_TOKENS) > 30_000


@pytest.mark.parametrize(
    ("capability", "activations"),
    [
        (RTX_50, "auto"),
        pytest.param(H100, "auto", marks=pytest.mark.release),
        pytest.param(RTX_50, "static", marks=pytest.mark.release),
    ],
)
def test_sound_kernels_pass(capability, activations):
    with planted_gpu(capability) as vendor:
        rows = [worker.examine(row, CPU) for row in planned(activations=activations)]
    assert [row for row in rows if row.state != "passed" or row.detail] == [] and vendor.calls
    for row in rows:
        least, most = {"exact": (45, 80), "nvfp4": (18, 24)}.get(row.kernel, (27, 45))
        assert least < row.figures["accuracy_db"] < most, row
    timings = [timing for row in rows for timing in row.figures["timings"]]
    assert {timing["lora_way"] for timing in timings if timing["tokens"] == MEDIUM} == {"beside"}
    assert "folded" in {timing["lora_way"] for timing in timings if timing["tokens"] == LONG}


def test_a_kernel_passes_with_triton():
    with planted_gpu(RTX_40, triton=True) as vendor:
        row = worker.examine(worker.Row("fp8-scaled", "triton", "fp8-tensor", SHAPE, "bf16", "auto", (128,)), CPU)
    assert (row.state, row.detail) == ("passed", "") and vendor.triton_launches


def test_the_longest_rows_raise_no_false_alarm():
    with planted_gpu(RTX_30):
        (row,) = (row for row in planned() if (row.kernel, row.format) == ("int8", "fp8-tile"))
        assert worker.examine(replace(row, shape=(128, 13824), tokens=(8,)), CPU).state == "passed"


@pytest.mark.parametrize(
    ("fault", "state", "words"),
    [
        ("nothing", "passed", ""),
        ("misplaced-tile", "wrong", "300 tokens was off"),
        ("one-token", "wrong", "1 token was off"),
        ("one-nan", "wrong", "off by nan"),
        ("lost-lora", "wrong", "with a LoRA"),
        ("raise", "raised", "OSError: cannot open"),
        ("no-memory", "out of memory", "OutOfMemoryError"),
    ],
)
def test_a_planted_fault_is_named(fault, state, words):
    with planted_gpu(RTX_40, [fault]):
        row = examined(fault)
    assert row.state == state and words in row.detail


def test_a_gpu_that_is_lost_is_a_crash():
    lost = mock.patch.object(devices, "synchronize", side_effect=RuntimeError("CUDA error: illegal memory access"))
    with planted_gpu(RTX_40), lost:
        row = examined("exact")
    assert row.state == "crashed" and "illegal memory access" in row.detail


@pytest.mark.parametrize(("free", "state", "tokens"), [(1_300_000, "passed", [256]), (500_000, "out of memory", [])])
def test_a_full_gpu_gets_fewer_tokens_or_none(free, state, tokens):
    with planted_gpu(RTX_40), mock.patch.object(worker, "free_bytes", lambda _: free):
        row = examined("exact")
    assert (row.state, [each["tokens"] for each in row.figures.get("timings", [])]) == (state, tokens)


def test_stock_runs_its_gemm_and_says_so_when_it_cannot():
    with planted_gpu(RTX_40) as vendor:
        assert examined("exact").detail == "" and vendor.calls == ["tensor"]
        with mock.patch.object(vendor, "_product", side_effect=RuntimeError("no kernel")):
            assert "stock's way warned" in examined("exact").detail
        with mock.patch.object(stock, "stock_linear", side_effect=ValueError("no layout")):
            row = examined("exact")
    assert row.state == "passed" and row.figures["timings"][0]["stock_seconds"] is None


@pytest.mark.parametrize(
    ("text", "public"),
    [
        (r"No such file: 'C:\\Users\\Ann O'Neil\\My Film\\cuda.lib' here", "No such file: '<folder>/cuda.lib' here"),
        (r"cannot open D:\Client Work\Top Secret\x.dll: gone", "cannot open <folder>/x.dll: gone"),
        (r"denied: \\studio\share\film", "denied: <path>"),
        ("Permission denied: '/mnt/client x/film one'", "Permission denied: '<path>'"),
        ("['/usr/bin/gcc', '-I/opt/secret/include', '-O3'] failed", "['<path>', '-I<path>', '-O3'] failed"),
        ("in ~/secret/a.py", "in <folder>/a.py"),
        ("at file:///srv/secret", "at <path>"),
        ("torchinductor_Jo Bloggs on JO-PC", "torchinductor_<name> on <name>"),
        ("see https://pytorch.org/docs, 3 GB/s, a / b", "see https://pytorch.org/docs, 3 GB/s, a / b"),
        ("two\nlines", "two lines"),
    ],
)
def test_errors_lose_folders_and_names(monkeypatch, text, public):
    monkeypatch.setattr(report.getpass, "getuser", lambda: "Jo Bloggs")
    monkeypatch.setattr(report.platform, "node", lambda: "jo-pc")
    assert report.without_private_text(text) == public
