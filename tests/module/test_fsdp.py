"""FSDP2 in real processes, and the two examples of docs/diffusers.md."""

import json
import re
import runpy
import socket
import sys

import pytest
import torch

from quantloader import load_model
from quantloader.convert import convert
from support.every_format import MIXES, Stack, inputs, write_stack
from support.paths import ROOT
from support.reference import relative_error
from support.tiny_diffusers import build


def write_examples(folder):
    """Returns each example's command line."""
    build("Wan").save_pretrained(folder / "wan")
    convert(folder / "wan", folder / "wan.safetensors", format="nvfp4")
    sources = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "diffusers.md").read_text("utf-8"), re.DOTALL)
    for index, source in enumerate(sources):
        (folder / f"example{index}.py").write_text(source, "utf-8")
    return [[str(folder / name) for name in (f"example{index}.py", "wan", "wan.safetensors")] for index in (0, 1)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named for Linux")
@pytest.mark.parametrize("ranks", [2, 3])
def test_every_format_is_sharded_packed_and_keeps_its_kernel(tmp_path, run_python, monkeypatch, ranks):
    for name, kinds in MIXES.items():
        write_stack(tmp_path / f"{name}.safetensors", kinds)
        write_stack(tmp_path / f"{name}.other", kinds, seed=1)
    alone, sharded = write_examples(tmp_path) if ranks == 2 and not torch.cuda.is_available() else ([], [])
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    script = ["-m", "support.sharded_rank", tmp_path, *sharded]
    done = run_python(*launch, f"--master-port={free_port()}", *script, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]

    for name, kinds in MIXES.items():
        model = Stack(len(kinds))
        report = load_model(model, tmp_path / f"{name}.safetensors")
        for result in results:
            assert relative_error(torch.tensor(result[name]["output"]), model(inputs())) < 1e-5
            assert result[name]["kernel_calls"] == len(report.layers) - report.formats.get("unquantized", 0)
    assert all(result["mixed"]["share"] < 1.1 / ranks for result in results)
    if alone:
        monkeypatch.setattr(sys, "argv", alone)
        monkeypatch.chdir(tmp_path)
        expected = runpy.run_path(alone[0])["prediction"]
        assert all(relative_error(torch.tensor(result["example"]), expected) < 1e-2 for result in results)
