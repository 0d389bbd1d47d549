import json

import pytest
import torch
from safetensors.torch import save_file

from quantloader.cli import main
from support import models
from support.reference import quantize_state


def test_the_demo_runs_three_formats(monkeypatch, capsys):
    monkeypatch.setattr("quantloader.cli.demo.default_device", lambda: torch.device("cpu"))
    assert main(["demo", "--json"]) == 0
    demo = json.loads(capsys.readouterr().out)
    assert demo["report"]["formats"] == {"fp8-tensor": 4, "fp8-block": 4, "nvfp4": 8}
    assert demo["report"]["file_bytes"] < 0.4 * demo["report"]["bf16_bytes"]
    assert sum(demo["calls"].values()) == 16
    assert demo["kernel_error"] < 1e-5 < demo["error"] < 0.1


def test_the_demo_prints_sizes_kernels_and_error(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("nvfp4: 8 layers", "in BF16", "Kernel calls", "Relative error"))


def test_inspect_counts_layers_and_bytes(tmp_path, capsys):
    state = models.wan()
    save_file(quantize_state(state)[0], tmp_path / "wan.safetensors")
    assert main(["inspect", str(tmp_path / "wan.safetensors"), "--json", "--matmul", "exact"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["formats"] == {"fp8-tensor": 7, "fp8-block": 7, "nvfp4": 6, "unquantized": 7}
    assert report["bf16_bytes"] == 2 * sum(tensor.numel() for tensor in state.values())
    assert {group["route"] for group in report["groups"]} == {"exact", "torch"}


def test_a_layer_name_cannot_drive_the_terminal(tmp_path, capsys):
    save_file({"a\x1b[2J\nb.weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}, tmp_path / "a.safetensors")
    assert main(["inspect", str(tmp_path / "a.safetensors"), "--layers"]) == 0
    assert "a\\x1b[2J\\nb  4x4  fp8-tensor" in capsys.readouterr().out


@pytest.mark.parametrize("content", [None, b"", b"<html>"])
def test_a_bad_file_is_one_message(tmp_path, capsys, content):
    if content is not None:
        (tmp_path / "bad.safetensors").write_bytes(content)
    assert main(["inspect", str(tmp_path / "bad.safetensors")]) == 1
    output, errors = capsys.readouterr()
    assert not output and len(errors.splitlines()) == 1 and "bad.safetensors" in errors
