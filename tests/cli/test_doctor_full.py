"""`doctor --full` as a whole, through real worker processes."""

import getpass
import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from quantloader.cli import main
from quantloader.cli.doctor import full, full_report, planning, processes, sweep
from quantloader.cli.doctor.tasks import Outcome, Row, TransferTask
from quantloader.ops import devices, transfers
from quantloader.ops.kernels.tiles import Tile
from quantloader.ops.select import settings
from quantloader.ops.select.verdicts import Store, Verdict
from support import doctor_worker, paths
from support.emulator import RTX_30, RTX_40

CPU = torch.device("cpu")


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    """The same card in this process and in its workers."""

    @contextmanager
    def emulated(capability, planted, patience=60, **options):
        card = {"capability": capability, "planted": planted, "store": str(tmp_path), **options}
        card |= {"length_limits": (8, 128), "kitchen_cuda": False}
        command = [sys.executable, doctor_worker.__file__, json.dumps(card)]
        monkeypatch.setattr(processes, "worker_command", lambda: command)
        monkeypatch.setattr(planning, "GPU_SIZES", planning.Sizes((160,), patience, ((128, 256),), 1))
        with doctor_worker.planted_card(**card):
            yield devices.identify(CPU)

    return emulated


def test_a_wrong_a_crashing_and_a_hanging_route_cost_one_row_each(emulated):
    with emulated(RTX_40, {"routes": ["segfault", "hang", "one-token", "raise", "one-nan"]}, patience=8, triton=False):
        settings.store_switched_off(["one-nan"])
        findings = full.examine(CPU, torch.bfloat16, "auto", minutes=10)
        text, report = full_report.as_text(findings), full_report.as_json(findings)
    bad = {(row["route"], row["format"]): row for row in report["routes"] if row["state"] != "passed"}
    assert {key: row["state"] for key, row in bad.items()} == {
        ("segfault", "fp8-tensor"): "raised" if sys.platform == "win32" else "crashed",  # There, ctypes catches it.
        ("hang", "fp8-tensor"): "hung",
        ("one-token", "fp8-tensor"): "wrong",
        ("raise", "fp8-tensor"): "raised",
        ("one-nan", "fp8-tensor"): "skipped",
    }
    assert len(report["routes"]) - len(bad) == 6 + 4 and findings.exit_status == 1
    assert "no answer within 8 s, in _hang (doctor_worker.py, line" in text
    assert "--disable segfault hang one-token raise`" in text
    assert "cannot open <folder>/kernel.so: gone" in text
    assert "| 2 / 3 / 4 " in text and "| 0.50 / 0.75 *" in text
    for private in ("Secret", str(Path.home()), str(paths.ROOT), f"/{getpass.getuser()}"):
        assert private not in text + json.dumps(report)


def test_the_fastest_right_tile_is_stored_and_the_timings_are_dropped(emulated, monkeypatch, capsys):
    default, slower, faster, wrong = [128, 256, 4, 1], [128, 128, 2, 1], [64, 256, 8, 1], [64, 128, 16, 1]
    planted = {"routes": [], "tiles": {"dequantize": [default, slower, wrong, faster]}, "wrong_tile": wrong}
    monkeypatch.setattr(transfers, "can_overlap", lambda _: True)
    with emulated(RTX_30, planted, real_tiles=True) as card:
        Store(card).put("timed", Verdict("passed", "", (1.0, 2.0, 3.0)))
        Store(card).put("faulty", Verdict("wrong", "off"))
        assert main(["doctor", "--full", "--json", "--device", "cpu", "--dtype", "float16"]) == 0
        assert settings.tuned_tiles(card) == {"dequantize": Tile(*faster)}
        assert Store(card).get("timed") is None and Store(card).get("faulty") == Verdict("wrong", "off")
    report = json.loads(capsys.readouterr().out)
    assert [(row["state"], row.get("speedup")) for row in report["tiles"]] == [
        ("passed", None),
        ("passed", pytest.approx(0.5)),
        ("wrong", None),
        ("passed", pytest.approx(2)),
    ]
    assert {(row["backend"], row["state"]) for row in report["routes"]} == {("triton", "passed"), ("torch", "passed")}
    assert report["transfers"]["state"] == "passed" and report["transfers"]["pinned_gbps"] > 0
    assert report["version"] == 1 and "Restart ComfyUI" in report["advice"][0]


def test_on_a_cpu_from_a_folder_of_any_name_with_an_isolated_python(monkeypatch, tmp_path, capsys):
    """As Windows' embedded Python, it ignores PYTHONPATH."""
    pack = tmp_path / "custom_nodes" / "Comfy UI-qüant.loader (1)"
    shutil.copytree(paths.ROOT, pack, ignore=shutil.ignore_patterns(".*", "tests", "docs", "benchmarks"))
    monkeypatch.setattr(processes, "PACK", pack)
    flags = SimpleNamespace(isolated=1, ignore_environment=1, no_user_site=1)
    monkeypatch.setattr(processes, "sys", SimpleNamespace(**vars(sys) | {"flags": flags}))
    monkeypatch.setattr(planning, "OTHER_SIZES", planning.Sizes((16,), 60, ((128, 256), (256, 128))))
    assert processes.worker_command()[1:] == ["-I", "-E", "-s", str(pack)]
    assert main(["doctor", "--full", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "Result: 14 passed;" in out and out.count("| cpu ") == out.count("| exact ") == 7
    assert "no copy stream" in out


# Workers that import no torch. `answer` writes a line as the real one does.
PRELUDE = """
import json, os, subprocess, sys, time
folder = sys.argv[-1]
job = json.load(open(folder + '/job.json'))
def answer(line):
    with open(folder + '/answers.jsonl', 'a') as file:
        print(json.dumps(line), file=file)
"""


@pytest.fixture
def scripted(monkeypatch):
    def run(script, groups=1, seconds=60, patience=60):
        monkeypatch.setattr(processes, "worker_command", lambda: [sys.executable, "-S", "-c", PRELUDE + script])
        rows = [[Row(TransferTask(group)) for _ in range(3)] for group in range(groups)]
        processes.Workers(CPU, patience).run(rows, time.monotonic() + seconds)
        return [[row.outcome for row in group] for group in rows]

    return run


@pytest.mark.parametrize(
    ("script", "detail"),
    [
        ("answer('ready'); os._exit(0)", "the process ended: exit code 0"),
        ("sys.exit('no /home/ann/torch.dll')", "the process did not start: exit code 1, after: no <folder>/torch.dll"),
    ],
)
def test_a_route_is_given_up_after_two_losses(scripted, script, detail):
    ((first, second, third),) = scripted(script)
    assert first == second == Outcome("crashed", detail) and third.state == "skipped"


def test_a_worker_whose_watchdog_fails_is_ended_with_its_children(scripted, monkeypatch):
    monkeypatch.setattr(processes, "_GRACE", 0.2)
    script = """
compiler = subprocess.Popen([sys.executable, '-S', '-c', 'import time; time.sleep(20)'])
print(compiler.pid, flush=True); answer('ready'); time.sleep(600)
"""
    ((first, _, _),) = scripted(script, patience=0.1)
    assert first.state == "hung"
    if sys.platform != "win32" and psutil.pid_exists(compiler := int(first.detail.split()[-1])):
        assert psutil.Process(compiler).status() == psutil.STATUS_ZOMBIE


def test_the_budget_cuts_rows_and_blames_no_kernel(scripted):
    script = "answer('ready'); answer({'state': 'passed'}); time.sleep(600)"
    assert [each.state for each in scripted(script, seconds=3)[0]] == ["passed", "cut", "cut"]


def test_a_slow_route_gets_its_share_and_then_waits_for_the_others(scripted):
    script = """
answer('ready')
answer({'state': 'passed', 'figures': {'began': time.time(), 'turn': job['turn_ends'] - time.time()}})
answer('done')
"""
    first, second = scripted(script, groups=2, seconds=100)
    began = [each.figures["began"] for pair in zip(first, second, strict=True) for each in pair]
    assert began == sorted(began) and 30 < first[0].figures["turn"] <= 50


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_what_was_not_reached_is_said(emulated, monkeypatch, capsys, is_cancelled):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with emulated(RTX_40, {}):
        if is_cancelled:
            monkeypatch.setattr(subprocess, "Popen", interrupt)
        else:
            monkeypatch.setattr(full, "_WORKING_SHARE", 0)
        assert main(["doctor", "--full", "--device", "cpu", "--minutes", "2"]) == (130 if is_cancelled else 0)
    out = capsys.readouterr().out
    assert "| cut " in out and "passed" not in out
    assert ("cancelled after" if is_cancelled else "Add `--minutes 4`") in out


def examined(monkeypatch, outcome_of):
    """The whole examination, with each task's outcome made up."""

    def run(_, groups, deadline):
        for row in (row for group in groups for row in group if row.outcome.state == "cut"):
            row.outcome = outcome_of(row.task)

    monkeypatch.setattr(processes.Workers, "run", run)
    findings = full.examine(CPU, None, "auto", minutes=10)
    return findings, " ".join(full_report.as_json(findings)["advice"])


def test_a_broken_triton_is_blamed_once_and_the_next_backend_gets_the_rows(emulated, monkeypatch):
    def outcome_of(task):
        uses_triton = getattr(task, "backend", "triton") == "triton"
        return Outcome("raised", "Failed to find C compiler") if uses_triton else Outcome("passed")

    with emulated(RTX_40, {}) as card:
        findings, advice = examined(monkeypatch, outcome_of)
        assert settings.tuned_tiles(card) == {}
    assert "none of its kernels worked" in advice and "--disable" not in advice and findings.exit_status == 1
    assert sum(row.task.route == "exact" and row.outcome.state == "passed" for row in findings.selector) == 6 + 1


def test_tiles_that_cannot_be_stored_are_not_used(emulated, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    tiles = {"dequantize": [[8, 8, 8, 1], [4, 4, 4, 1]]}
    with emulated(RTX_30, {"tiles": tiles}, store=str(tmp_path / "file" / "cache")):
        findings, advice = examined(monkeypatch, lambda _: Outcome("passed", "", {"speedup": 2.0}))
    assert "could not be stored" in advice and str(tmp_path) not in advice and findings.tuned_tiles == {}


A, B, C = Tile(1, 1, 1), Tile(2, 2, 2), Tile(3, 3, 3)


@pytest.mark.parametrize(
    ("outcomes", "earlier", "winner"),
    [
        ((1.0, 1.02, 0.5), None, None),
        ((1.0, 1.1, 1.2), B, C),
        ((1.0, "wrong", 1.0), B, None),
        ((1.0, "cut", 1.0), B, B),
        (("crashed", 0.5, 0.8), None, C),
        (("raised", "hung", "wrong"), C, None),
    ],
)
def test_which_tile_wins(outcomes, earlier, winner):
    def row(each):
        passed = isinstance(each, float) and Outcome("passed", "", {"speedup": each, "seconds": 1 / each})
        return Row(TransferTask(1), passed or Outcome(each))

    assert sweep.Contest(dict(zip((A, B, C), map(row, outcomes), strict=True))).winner(earlier) == winner


@pytest.mark.gpu
def test_on_a_gpu(capsys):
    assert main(["doctor", "--full"]) == 0, capsys.readouterr().out
