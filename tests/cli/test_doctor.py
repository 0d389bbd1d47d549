import json
from functools import partial
from unittest import mock

import pytest
import torch

from quantloader.cli import main
from quantloader.cli.doctor import overview
from quantloader.ops import devices
from quantloader.ops.select import check, settings
from quantloader.ops.select.case import Length
from support import emulator
from support.emulator import RTX_30, RTX_40

FORMATS = ["fp8-tensor", "fp8-channel", "fp8-block", "fp8-tile", "mxfp8", "nvfp4", "gguf-Q4_K", "gguf-Q8_0"]
emulate = partial(emulator.emulate, length_limits=(8, 32))


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(overview, "SHAPE", (128, 256))

    def run(*words):
        assert main(["doctor", "--device", "cpu", *words]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return run


def test_on_a_cpu(run):
    report = run("--json")
    assert [(entry["format"], entry["route"]) for entry in report["formats"]] == [(name, "cpu") for name in FORMATS]
    released = "version device card shape dtype matmul activations formats faults switched_off advice store"
    assert set(released.split()) <= set(report) and "driver" in report["card"]


def test_it_notices_a_gpu_that_torch_cannot_use(run):
    with mock.patch.object(overview, "nvidia_driver", lambda: "581.15"), mock.patch("torch.cuda.is_available", bool):
        assert "Install a CUDA build that suits driver 581.15" in run()


def test_it_checks_and_advises(run, tmp_path):
    with emulate(RTX_40, triton=False, kitchen_cuda=False, windows=True, store=tmp_path) as vendor:
        text, report = run(), run("--json")
    assert "no Triton" in text and text.count("pip install") == 1 and str(tmp_path) in text
    assert [entry["route"] for entry in report["formats"]][:5] == ["fp8-scaled"] * 2 + ["exact"] * 2 + ["expanded"]
    assert vendor.calls and "it passed its check" in text and not list(tmp_path.iterdir())


def test_it_takes_the_loaders_options(run):
    with emulate(RTX_30, triton=False):
        text = run()
        assert "rotated INT8" in text and "pip install" in text and "[fallback]" not in text
        assert {entry["route"] for entry in run("--json", "--matmul", "exact", "--dtype", "fp16")["formats"]} == {
            "exact"
        }


def test_a_fault_is_listed_for_as_long_as_it_lasts(run):
    with emulate(RTX_40, triton=False, kitchen_cuda=False, windows=True) as vendor:
        with mock.patch.object(torch, "_scaled_mm", lambda *args, **kwargs: -vendor.scaled_mm(*args, **kwargs)):
            assert "Checks that failed" in run()
            report = run("--json")
        assert (report["formats"][0]["route"], report["faults"][0]["kernel"]) == ("exact", "fp8-scaled")
        report = run("--json")
    assert (report["formats"][0]["route"], report["faults"]) == ("fp8-scaled", [])


def test_reset_deletes_demotions_and_nothing_else(run, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTLOADER_CACHE", str(tmp_path))
    (tmp_path / "notes.json").write_text("{}")
    settings.store_demotions(devices.identify(torch.device("cpu")), {"int8": [Length.LONG]})
    assert run("--json")["demoted"] == [{"kernel": "int8", "length": "long"}]
    assert run("--reset", "--json") == {"version": 1, "store": str(tmp_path), "removed": 1}
    assert "nothing to forget" in run("--reset") and [path.name for path in tmp_path.iterdir()] == ["notes.json"]


@pytest.mark.parametrize(("checker", "culprit"), [("check_kernel", "int8"), ("check_dequantizer", "eager")])
def test_the_command_that_a_crash_names_keeps_layers_off_what_crashed(run, capsys, checker, culprit):
    is_lost = []

    def crash(*_):
        is_lost.append(True)
        raise RuntimeError("CUDA error: illegal memory access")

    def synchronize(_):
        if is_lost:
            raise RuntimeError("CUDA error")

    with emulate(RTX_30, triton=False), mock.patch.object(check, checker, crash):
        with mock.patch.object(devices, "synchronize", synchronize):
            assert main(["doctor", "--device", "cpu"]) == 1
        assert f"`quantloader doctor --disable {culprit}`" in capsys.readouterr().err
        run("--disable", culprit)
        report = run("--json")
    assert ({entry["route"] for entry in report["formats"]}, report["faults"], len(is_lost)) == ({"exact"}, [], 1)


@pytest.mark.parametrize(("short", "long"), [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float32")])
def test_a_dtype_has_two_spellings(run, short, long):
    assert run("--json", "--dtype", short)["dtype"] == run("--json", "--dtype", long)["dtype"] == short


def test_a_kernel_is_switched_off_by_name_until_it_is_switched_on(run, tmp_path):
    with emulate(RTX_30, triton=False, store=tmp_path) as vendor:
        kernel = run("--json")["formats"][0]["route"]
        assert "Restart ComfyUI" in run("--disable", kernel)
        run("--reset")
        vendor.calls.clear()
        report = run("--json")
        assert (report["formats"][0]["route"], report["switched_off"], vendor.calls) == ("exact", [kernel], [])
        assert f"Switched off by you: {kernel}." in run()
        assert run("--enable", kernel, "--json")["switched_off"] == []
        assert run("--json")["formats"][0]["route"] == kernel != "exact"


def test_a_kernel_that_an_update_removed_can_be_cleared(run, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTLOADER_CACHE", str(tmp_path))
    settings.store_switched_off(["gone"])
    assert run("--json")["switched_off"] == ["gone"]
    assert run("--enable", "gone", "--json")["switched_off"] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--disable", "exact"), "No kernel called 'exact' can be switched. Choose from: "),
        (("--enable", "toaster"), "No kernel called 'toaster'"),
        (("--minutes", "3"), "Add --full"),
    ],
)
def test_a_mistake_is_one_message_and_stores_nothing(capsys, monkeypatch, tmp_path, words, message):
    monkeypatch.setenv("QUANTLOADER_CACHE", str(tmp_path))
    assert main(["doctor", *words]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("device", ["cuda:99", "toaster", "hpu"])
def test_an_unknown_device_is_one_message(device, capsys):
    assert main(["doctor", "--device", device]) == 1
    assert capsys.readouterr().err.startswith(f"quantloader doctor: There is no device {device!r}")
