import argparse
import json
import sys

import pytest
import torch

from quantloader.cli import bench, main, stock
from quantloader.cli.bench import contenders, contest
from quantloader.cli.bench.measure import median_seconds, peak_bytes
from quantloader.ops.select import selector
from support.emulator import RTX_40, RTX_50, emulate

CPU = torch.device("cpu")
QUICK = ("bench", "--device", "cpu", "--repeats", "1", "--tokens", "4")
ONE_LAYER = (*QUICK, "--shapes", "128x256", "--formats", "fp8-tensor")
BUILT_IN = ("--contenders", "ours", "unquantized", "dequantize", "kitchen")


def run_json(capsys, *words, status=0):
    assert main([*words, "--json"]) == status
    return {row["contender"]: row for row in json.loads(capsys.readouterr().out)["rows"]}


@pytest.mark.parametrize("format", bench.FORMATS)
@pytest.mark.parametrize("workload", [("--shapes", "150x200"), ("--block", "128x256")])
def test_contenders_compute_the_same_thing(capsys, kernel_calls, workload, format):
    rows = run_json(capsys, *QUICK, *BUILT_IN, *workload, "--formats", format)
    assert ("kitchen" in rows) == (format in ("fp8-tensor", "mxfp8", "nvfp4"))
    assert all(row["seconds"] > 0 and row["peak_bytes"] > 0 for row in rows.values())
    assert rows.pop("unquantized")["error"] < 1e-6
    assert 0.01 < rows["ours"]["error"] < (0.2 if format == "nvfp4" else 0.05)
    assert [row["error"] for row in rows.values()] == pytest.approx([rows["ours"]["error"]] * len(rows), rel=1e-3)
    assert [rows["ours"]["route"]] == list(kernel_calls())


@pytest.mark.parametrize("format", bench.FORMATS)
def test_torchao_is_a_contender_where_installed(capsys, format):
    pytest.importorskip("torchao")
    rows = run_json(capsys, *QUICK, "--shapes", "128x256", "--formats", format)
    assert rows["torchao"]["error"] == pytest.approx(rows["ours"]["error"], rel=0.2)


def test_kitchen_gets_quantized_activations_on_a_gpu_with_a_gemm(capsys):
    with emulate(RTX_40, triton=False) as vendor:
        rows = run_json(capsys, *ONE_LAYER, "--contenders", "kitchen", "dequantize", "--dtype", "bf16")
    assert set(vendor.calls) == {"tensor"}
    assert rows["kitchen"]["route"] == "quantized activations"
    assert 1.1 < rows["kitchen"]["error"] / rows["dequantize"]["error"] < 2


@pytest.mark.parametrize(("format", "top"), [("fp8-tensor", 448), ("nvfp4", 6 * 448)])
def test_we_and_kitchen_get_the_same_calibrated_input_scale(capsys, monkeypatch, format, top):
    ours, kitchens = set(), set()
    linear, from_float = contenders.linear, stock.QuantizedTensor.from_float

    def our_call(x, weight, *args, **kwargs):
        ours.add((float(weight._params.input_scale), float(x.abs().max())))
        return linear(x, weight, *args, **kwargs)

    def kitchens_call(x, layout, scale):
        kitchens.add((float(scale), float(x.abs().max())))
        return from_float(x, layout, scale=scale)

    monkeypatch.setattr(contenders, "linear", our_call)
    monkeypatch.setattr(stock.QuantizedTensor, "from_float", kitchens_call)
    with emulate(RTX_50, triton=False):
        rows = run_json(capsys, *QUICK, "--shapes", "128x256", "--formats", format, "--contenders", "ours", "kitchen")
    assert not rows["kitchen"]["failure"] and ours == kitchens
    ((scale, peak),) = ours
    assert scale == pytest.approx(peak / top)


@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-block", "nvfp4"])
def test_every_contender_gets_the_lora(capsys, monkeypatch, format):
    monkeypatch.setattr(contest, "LORA_SHARE", 0.5)  # One that lost it would be off by 45%.
    rows = run_json(capsys, *QUICK, *BUILT_IN, "--shapes", "128x256", "--formats", format, "--lora", "8")
    assert rows["ours"]["route"] == "cpu, LoRA beside"
    assert rows.pop("unquantized")["error"] < 1e-6
    assert all(0.01 < row["error"] < 0.25 for row in rows.values())
    assert rows["ours"]["error"] < rows["dequantize"]["error"]


def test_a_long_input_takes_the_lora_into_our_gemm(capsys):
    with emulate(RTX_40, kitchen_cuda=False, length_limits=(2, 4)):
        assert main([*ONE_LAYER, "--contenders", "ours", "--lora"]) == 0
    out = capsys.readouterr().out
    assert "rank-64 LoRA" in out and "LoRA appended" in out


@pytest.mark.parametrize(("short", "long"), [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float32")])
def test_a_dtype_has_two_spellings(capsys, short, long):
    for spelling in (short, long):
        assert main([*ONE_LAYER, "--contenders", "ours", "--dtype", spelling, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["settings"]["dtype"] == long


def test_options_reach_our_layer(capsys):
    words = "--shapes", "48x80", "--formats", "mxfp8", "--matmul", "exact", "--activations", "per-token"
    rows = run_json(capsys, *QUICK, *words, "--dtype", "bfloat16", "--contenders", "ours", "unquantized")
    assert rows["unquantized"]["route"] == "bfloat16 matmul"
    assert ((48, 80), "exact", "per-token") in {(s.shape, s.matmul, s.activations) for s in selector.calls}


@pytest.mark.parametrize(("name", "status"), [("kitchen", 0), ("ours", 1)])
def test_a_failure_is_a_row_and_only_ours_fails_the_command(capsys, monkeypatch, name, status):
    def out_of_memory(x):
        raise torch.OutOfMemoryError("no room\nsecond line")

    monkeypatch.setitem(contenders.CONTENDERS, name, lambda layer: (out_of_memory, ""))
    rows = run_json(capsys, *ONE_LAYER, *BUILT_IN, status=status)
    assert (rows[name]["failure"], rows[name]["seconds"]) == ("OutOfMemoryError: no room", None)
    assert rows["dequantize"]["seconds"] > 0


def test_a_nan_result_is_a_failure_not_a_time(capsys, monkeypatch):
    monkeypatch.setitem(contenders.CONTENDERS, "kitchen", lambda layer: (lambda x: x[:, :128] * torch.nan, ""))
    assert main([*ONE_LAYER, *BUILT_IN]) == 0
    assert "failed: ArithmeticError" in capsys.readouterr().out


def test_table_json_file_and_plot_from_one_run(capsys, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    assert main([*ONE_LAYER, *BUILT_IN, "--json", str(tmp_path / "b.json"), "--plot", str(tmp_path / "b.png")]) == 0
    lines = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]
    document = json.loads((tmp_path / "b.json").read_text())
    assert document["version"] == 1 and document["settings"]["device"] == "cpu"
    assert [line[3].strip() for line in lines] == list(BUILT_IN[1:])
    assert [float(line[4]) for line in lines] == pytest.approx([r["seconds"] * 1e3 for r in document["rows"]], rel=0.01)
    assert image.imread(tmp_path / "b.png").std() > 0.05


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--plot", "b.png"), "pip install matplotlib"),
        (("--json", "absent/b.json"), "folder that exists"),
        (("--device", "cuda:99"), "no device 'cuda:99'"),
        (("--block", "100x200"), "multiple of 128"),
        (("--contenders", "torchao"), "torchao is not installed"),
    ],
)
def test_a_mistake_is_one_message_before_any_timing(capsys, monkeypatch, tmp_path, kernel_calls, words, message):
    monkeypatch.chdir(tmp_path)
    for module in ("matplotlib", "matplotlib.backend_bases", "torchao"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main([*ONE_LAYER, *words]) == 1
    out, err = capsys.readouterr()
    assert message in err and len(err.splitlines()) == 1
    assert not out and not kernel_calls()


@pytest.mark.parametrize("words", [("--tokens", "0"), ("--shapes", "5120"), ("--shapes", "4x-4"), ("--block", "wan")])
def test_bad_sizes_are_usage_errors(capsys, words):
    with pytest.raises(SystemExit):
        main(["bench", *words])
    assert "is not" in capsys.readouterr().err


def test_a_gpu_gets_video_sizes():
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    workloads = bench.workloads(parser.parse_args([]), on_cpu=False)
    assert {shape for w in workloads for shape in w.shapes} == {(5120, 5120), (13824, 5120), (5120, 13824)}
    assert all(max(w.tokens) > 20_000 for w in workloads)
    assert len(workloads[-1].shapes) == 10


def test_peak_counts_what_is_held_at_once():
    def call():
        torch.empty(3 << 20, dtype=torch.uint8)
        return [torch.empty(2 << 20, dtype=torch.uint8) for _ in range(2)]

    assert peak_bytes(call, CPU) == 4 << 20


def test_calls_take_turns_and_a_gpu_is_waited_for(monkeypatch):
    queued, order, now = [], [], [0.0]

    def launch(seconds):
        order.append(seconds)
        queued.append(seconds)

    def synchronize(device):
        now[0] += sum(queued)
        queued.clear()

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    calls = {"a": lambda: launch(1), "b": lambda: launch(3)}
    assert median_seconds(calls, torch.device("cuda:0"), 2, lambda: now[0]) == {"a": 1, "b": 3}
    assert order == [1, 3, 1, 3]


def test_needs_no_comfyui_and_keeps_stderr_for_progress(run_python):
    result = run_python("-m", "quantloader", *ONE_LAYER, *BUILT_IN, "--json")
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout)["rows"]) == 4
    assert result.stderr.splitlines()[-1] == "[1/1] 128x256, fp8-tensor"


@pytest.mark.gpu
@pytest.mark.parametrize("format", bench.FORMATS)
def test_on_a_gpu(capsys, format):
    rows = run_json(capsys, "bench", "--shapes", "1024x1024", "--tokens", "2048", "--formats", format)
    assert rows["ours"]["error"] < (0.2 if format == "nvfp4" else 0.06)
    assert rows["ours"]["peak_bytes"] >= 2048 * 1024 * 2
