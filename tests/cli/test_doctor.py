import json
from unittest import mock

import pytest
import torch

from quantloader.cli import main
from quantloader.cli.doctor import overview
from quantloader.ops import devices
from quantloader.ops.select import settings
from support.emulator import RTX_30, RTX_40, emulate

FORMATS = ["fp8-tensor", "fp8-channel", "fp8-block", "fp8-tile", "mxfp8", "nvfp4"]


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(overview, "SHAPE", (128, 128))

    def run(*words):
        assert main(["doctor", "--device", "cpu", *words]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return run


def test_on_a_cpu(run):
    report = run("--json")
    assert [(entry["format"], entry["route"]) for entry in report["formats"]] == [(name, "cpu") for name in FORMATS]


def test_it_notices_a_card_that_torch_cannot_use(run):
    with mock.patch.object(devices, "nvidia_driver", lambda: "581.15"), mock.patch("torch.cuda.is_available", bool):
        assert "Install a CUDA build that suits driver 581.15" in run()


def test_it_checks_times_and_advises(run, tmp_path):
    with emulate(
        RTX_40, triton=False, kitchen_cuda=False, windows=True, store=tmp_path, speedups={"fp8-scaled": (0.8, 1.4, 1.8)}
    ):
        text, report = run(), run("--json")
    assert "1.00x at 32 tokens, 1.40x at 512 tokens, 1.80x at 16384 tokens" in text
    assert "no Triton" in text
    assert text.count("pip install") == 1
    assert str(tmp_path) in text
    assert [entry["route"] for entry in report["formats"]] == ["fp8-scaled"] * 2 + ["exact"] * 2 + ["expanded"] * 2


def test_it_takes_the_loaders_options(run):
    with emulate(RTX_30, triton=False):
        text = run()
        assert "rotated INT8" in text and "pip install" in text and "[fallback]" not in text
        assert {entry["route"] for entry in run("--json", "--matmul", "exact", "--dtype", "fp16")["formats"]} == {
            "exact"
        }


def test_a_fault_is_listed_until_it_is_reset(run, tmp_path):
    (tmp_path / "notes.json").write_text("not ours")
    with emulate(RTX_40, triton=False, kitchen_cuda=False, windows=True, store=tmp_path) as vendor:
        with mock.patch.object(torch, "_scaled_mm", lambda *args, **kwargs: -vendor.scaled_mm(*args, **kwargs)):
            assert "Checks that failed" in run()
        assert run("--json")["formats"][0]["route"] == "exact"
        assert "Forgot" in run("--reset")
        assert run("--reset", "--json")["removed"] == 0
        report = run("--json")
    assert (report["formats"][0]["route"], report["faults"]) == ("fp8-scaled", [])
    assert (tmp_path / "notes.json").exists()


@pytest.mark.parametrize(("short", "long"), [("bf16", "bfloat16"), ("fp16", "float16"), ("fp32", "float32")])
def test_a_dtype_has_two_spellings(run, short, long):
    assert run("--json", "--dtype", short)["dtype"] == run("--json", "--dtype", long)["dtype"] == short


def test_a_route_is_switched_off_by_name_until_it_is_switched_on(run, tmp_path):
    with emulate(RTX_30, triton=False, store=tmp_path) as vendor:
        route = run("--json")["formats"][0]["route"]
        assert "Restart ComfyUI" in run("--disable", route)
        run("--reset")
        vendor.calls.clear()
        report = run("--json")
        assert (report["formats"][0]["route"], report["switched_off"], vendor.calls) == ("exact", [route], [])
        assert f"Switched off by you: {route}." in run()
        assert run("--enable", route, "--json")["switched_off"] == []
        assert run("--json")["formats"][0]["route"] == route != "exact"


def test_a_route_that_an_update_removed_can_be_cleared(run, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTLOADER_CACHE", str(tmp_path))
    settings.store_switched_off(["gone"])
    assert run("--enable", "gone", "--json")["switched_off"] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--disable", "exact"), "No route called 'exact' can be switched. Choose from: "),
        (("--enable", "toaster"), "No route called 'toaster'"),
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
