"""FSDP2 in real processes, and the two examples of the manual."""

import json
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from quantloader import load_model
from quantloader.convert import convert
from support.every_format import MIXES, Stack, inputs, write_stack
from support.paths import ROOT
from support.reference import relative_error
from support.tiny_diffusers import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named for Linux")


def write_examples(folder):
    """Returns the command lines of the manual's two Wan examples: in one process, and sharded."""
    build("Wan").save_pretrained(folder / "wan")
    convert(folder / "wan", folder / "wan.safetensors", format="nvfp4")
    manual = "".join(page.read_text("utf-8") for page in sorted((ROOT / "docs").glob("*.md")))
    sources = [each for each in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "prediction = " in each]
    alone, sharded = sorted(sources, key=lambda source: "fully_shard" in source)
    (folder / "alone.py").write_text(alone, "utf-8")
    (folder / "sharded.py").write_text(sharded, "utf-8")
    return [
        [str(folder / name) for name in (script, "wan", "wan.safetensors")] for script in ("alone.py", "sharded.py")
    ]


def run_ranks(run_python, folder, count, example=()):
    """Each rank's results. The environment is what torchrun would set."""
    for name, kinds in MIXES.items():
        write_stack(folder / f"{name}.safetensors", kinds)
        write_stack(folder / f"{name}.other", kinds, seed=1)
    shared = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": str(count)}

    def run(rank):
        environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        return run_python("-m", "support.sharded_rank", folder, *example, env=environment, timeout=600)

    with ThreadPoolExecutor(count) as pool:
        for done in pool.map(run, range(count)):
            assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.release)])
def test_every_format_is_sharded_packed_and_keeps_its_kernel(tmp_path, run_python, ranks):
    results = run_ranks(run_python, tmp_path, ranks)
    for name, kinds in MIXES.items():
        model = Stack(len(kinds))
        report = load_model(model, tmp_path / f"{name}.safetensors")
        for result in results:
            assert relative_error(torch.tensor(result[name]["output"]), model(inputs())) < 1e-5
            assert result[name]["kernel_calls"] == len(report.layers) - report.formats.get("unquantized", 0)
    assert all(result["mixed"]["share"] < 1.1 / ranks for result in results)


@pytest.mark.release
def test_the_manuals_examples_agree(tmp_path, run_python, monkeypatch):
    alone, sharded = write_examples(tmp_path)
    results = run_ranks(run_python, tmp_path, 2, sharded)
    monkeypatch.setattr(sys, "argv", alone)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    expected = runpy.run_path(alone[0])["prediction"]
    assert all(relative_error(torch.tensor(result["example"]), expected) < 1e-2 for result in results)
