"""`doctor --full` as a whole: its worker processes, its demotions and its report."""

import getpass
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from quantloader.cli import main
from quantloader.cli.doctor import full, report, worker
from quantloader.ops import devices, transfers
from quantloader.ops.dispatch import packed_linear
from quantloader.ops.quantize import quantize
from quantloader.ops.select import selector, settings
from quantloader.ops.select.case import Length
from support import doctor_worker, paths
from support.doctor_worker import LONG, MEDIUM, SHAPE, planted_gpu
from support.emulator import RTX_30, RTX_40

CPU = torch.device("cpu")
FULL = ("doctor", "--full", "--device", "cpu")


def demoted():
    return {(kernel_id, length.name) for kernel_id, length in settings.demotions(devices.identify(CPU))}


def at_all_lengths(*kernel_ids):
    return {(kernel_id, length.name) for kernel_id in kernel_ids for length in Length}


def test_a_wrong_a_crashing_and_a_hanging_kernel_are_demoted_and_the_report_is_public(monkeypatch, tmp_path):
    gpu = {"capability": RTX_40, "faults": ["segfault", "hang", "one-token", "raise", "one-nan", "nothing"]}
    run_worker = full.run_worker

    def run_in_a_process_only_if_it_must(rows, device, turn, timeout):
        if rows[0].kernel in ("segfault", "hang"):
            monkeypatch.setattr(full, "GPU_PATIENCE", 5 if rows[0].kernel == "hang" else 120)
            return run_worker(rows, device, turn, timeout)
        for row in (row for row in rows if row.state == "cut"):
            vars(row).update(vars(worker.examine(row, device)))

    monkeypatch.setattr(full, "worker_command", lambda: [sys.executable, doctor_worker.__file__, json.dumps(gpu)])
    monkeypatch.setattr(full, "run_worker", run_in_a_process_only_if_it_must)
    with planted_gpu(**gpu):
        settings.store_switched_off(["one-nan"])
        findings = full.examine(CPU, None, "auto", minutes=60)
        text, document = report.as_text(findings), report.as_json(findings)
        assert demoted() == at_all_lengths("segfault", "hang", "one-token", "raise")
        assert selector.describe(quantize(torch.ones(SHAPE), "fp8-channel").scheme, CPU).id == "nothing"
    states = {}
    for row in document["routes"]:
        states.setdefault(row["route"], []).append(row["state"])
    assert set(states.pop("exact")) == {"passed"} and findings.exit_status == 1
    assert states == {
        # On Windows, ctypes catches it.
        "segfault": ["passed", "raised", "passed"] if sys.platform == "win32" else ["passed", "crashed", "skipped"],
        "hang": ["passed", "hung", "skipped"],
        "one-token": ["passed", "wrong", "passed"],
        "raise": ["passed", "raised", "passed"],
        "one-nan": ["skipped"],
        "nothing": ["passed"] * 3,
    }
    assert "no answer within 5 s, in _hang (doctor_worker.py, line" in text
    assert "Demoted on this GPU: raise, for all inputs." in text and "Restart ComfyUI" in text
    assert "cannot open <folder>/kernel.so: gone" in text
    assert "| 2 / 3 / 4 " in text and "| 0.50 / 0.75 *" in text
    for private in ("Secret", str(Path.home()), str(paths.ROOT), f"/{getpass.getuser()}"):
        assert private not in text + json.dumps(document)


def test_on_a_cpu_from_a_folder_of_any_name_with_an_isolated_python(monkeypatch, tmp_path, capsys):
    """As Windows' embedded Python, it ignores PYTHONPATH."""
    pack = tmp_path / "custom_nodes" / "Comfy UI-qüant.loader (1)"
    shutil.copytree(paths.ROOT, pack, ignore=shutil.ignore_patterns(".*", "tests", "docs", "benchmarks"))
    flags = SimpleNamespace(isolated=1, ignore_environment=1, no_user_site=1)
    monkeypatch.setattr(full, "PACK", pack)
    monkeypatch.setattr(full, "sys", SimpleNamespace(**vars(sys) | {"flags": flags}))
    monkeypatch.setattr(full, "SHAPES", (SHAPE, SHAPE[::-1]))
    monkeypatch.setattr(full, "FORMATS", ("nvfp4",))
    assert full.worker_command()[1:] == ["-I", "-E", "-s", str(pack)]
    assert main([*FULL, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    rows = document["routes"]
    assert [(row["route"], row["state"]) for row in rows] == [("exact", "passed")] * 2 + [("cpu", "passed")] * 2
    assert all(row["accuracy_db"] > 100 and row["timings"][0]["stock_seconds"] > 0 for row in rows)

    released = "version device card system minutes seconds cancelled routes tiles tuned_tiles transfers switched_off"
    assert {*released.split(), "advice"} <= set(document)
    released = "state detail route backend format shape dtype activations tokens accuracy_db least_db timings"
    assert set(released.split()) == set(rows[0])
    assert set(rows[0]["timings"][0]) == {"tokens", "seconds", "lora_seconds", "stock_seconds", "lora_way"}


# Workers that import no torch. `answer` writes a line as the real one does.
PRELUDE = """
import json, os, sys, time
folder = sys.argv[-1]
job = json.load(open(folder + '/job.json'))
def answer(state):
    with open(folder + '/answers.jsonl', 'a') as file:
        print(json.dumps({'state': state}), file=file)
"""


@pytest.mark.parametrize(
    ("script", "states", "detail"),
    [
        ("sys.exit('no torch.dll')", ["crashed", "skipped", "skipped"], "ended: exit code 0x1, after: no torch.dll"),
        ("answer('passed'); answer('crashed')", ["passed", "crashed", "skipped"], ""),
        ("answer('passed')", ["passed", "cut", "cut"], ""),
        ("answer('passed'); time.sleep(600)", ["passed", "cut", "cut"], ""),
    ],
    ids=["no start", "a lost GPU", "the end of its turn", "the end of the time"],
)
def test_how_a_worker_ends(monkeypatch, script, states, detail):
    monkeypatch.setattr(full, "worker_command", lambda: [sys.executable, "-S", "-c", PRELUDE + script])
    rows = [worker.Row("exact") for _ in range(3)]
    full.run_worker(rows, CPU, turn=1, timeout=2 if "sleep" in script else 60)
    assert [row.state for row in rows] == states and detail in rows[0].detail


@pytest.fixture
def made_up(monkeypatch, capsys):
    """Runs the command. `outcome(row, tokens)` is a state, or the kernel's seconds beside stock's one second."""

    def run(outcome, *options):
        def run_worker(rows, device, turn, timeout):
            run.turns.append((turn, timeout))
            for row in (row for row in rows if row.state == "cut"):
                results = [outcome(row, tokens) for tokens in row.tokens]
                if isinstance(results[-1], str):
                    row.state = results[-1]
                    continue
                timings = [
                    {"tokens": tokens, "seconds": each, "lora_seconds": each, "stock_seconds": 1}
                    for tokens, each in zip(row.tokens, results, strict=True)
                ]
                row.state, row.figures = "passed", {"accuracy_db": 30, "timings": timings}

        run.turns = []
        monkeypatch.setattr(full, "run_worker", run_worker)
        return main([*FULL, *options]), capsys.readouterr().out

    return run


def kernel_for(tokens, kernel_calls):
    selector.forget()
    kernel_calls()
    packed_linear(torch.ones((tokens, SHAPE[1]), dtype=torch.bfloat16), quantize(torch.randn(SHAPE), "nvfp4"), None)
    return list(kernel_calls())


def test_a_kernel_is_demoted_only_for_the_length_at_which_it_is_clearly_slower(made_up, kernel_calls):
    with planted_gpu(RTX_30):
        status, out = made_up(lambda row, tokens: {MEDIUM: 1.3, LONG: 1.1}[tokens] if row.kernel == "int8" else 1)
        assert (status, demoted()) == (0, {("int8", "MEDIUM")}) and "int8, for inputs of 8 to 127 tokens" in out
        assert (kernel_for(MEDIUM, kernel_calls), kernel_for(LONG, kernel_calls)) == (["exact"], ["int8"])
        main(["doctor", "--reset"])
        assert kernel_for(MEDIUM, kernel_calls) == ["int8"]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({"int8": 0.5, "fp8-rowwise": 0.9, "fp8-scaled": 0.7}, {"fp8-rowwise"}),
        ({"int8": 0.9, "fp8-rowwise": 0.5, "fp8-scaled": 0.5, "expanded-rowwise": 0.1}, set()),
        ({"int8": 0.5, "fp8-rowwise": 1.5, "fp8-scaled": 2.0}, {"fp8-rowwise", "fp8-scaled"}),
    ],
    ids=["against the next row", "it still wins for other formats", "the next row is demoted too"],
)
def test_a_kernel_is_compared_with_what_would_replace_it(made_up, seconds, expected):
    with planted_gpu(RTX_40):
        made_up(lambda row, _: seconds.get(row.kernel, 1))
        assert {kernel_id for kernel_id, length in demoted() if length == "LONG"} == expected


@pytest.mark.parametrize(
    ("state", "options", "is_lifted"),
    [(1, (), True), (1, ("--dtype", "bf16"), False), ("cut", (), False), ("out of memory", (), False)],
)
def test_only_a_whole_examination_lifts_a_demotion(made_up, state, options, is_lifted):
    with planted_gpu(RTX_30):
        settings.store_demotions(devices.identify(CPU), {"int8": list(Length)})
        assert made_up(lambda row, _: state if row.format == "nvfp4" else 1, *options)[0] == 0
        assert demoted() == (set() if is_lifted else at_all_lengths("int8"))


@pytest.mark.parametrize(
    ("fails", "state", "is_demoted"),
    [
        (lambda row: row.kernel == "int8" and row.backend == "triton", "wrong", False),
        (lambda row: row.kernel == "int8" and row.backend == "triton", "crashed", True),
        (lambda row: row.kernel == "int8", "wrong", True),
        (lambda row: row.format == "nvfp4", "crashed", False),
        (lambda row: True, "crashed", False),
    ],
    ids=["another backend works", "it crashes", "no backend works", "exact fails too", "nothing starts"],
)
def test_a_kernel_is_blamed_only_for_its_own_failure(made_up, fails, state, is_demoted):
    with planted_gpu(RTX_30, triton=True):
        status, out = made_up(lambda row, _: state if fails(row) else 1)
        assert (status, demoted()) == (1, at_all_lengths("int8") if is_demoted else set())
    assert ("--disable int8`" in out) != is_demoted and "Triton is installed, but" not in out


def test_a_broken_triton_is_blamed_once_and_the_next_backend_gets_the_rows(made_up):
    with planted_gpu(RTX_40, triton=True):
        status, out = made_up(lambda row, _: "raised" if row.backend == "triton" else 1)
        assert (status, demoted()) == (1, set())
    assert "none of its kernels worked" in out and "--disable" not in out and out.count("| raised ") == 1
    assert "| int8             | eager   | nvfp4 " in out


def test_demotions_that_cannot_be_stored_are_said(made_up, tmp_path):
    (tmp_path / "file").touch()
    with planted_gpu(RTX_30, store=tmp_path / "file" / "cache"):
        _, out = made_up(lambda row, _: "wrong" if row.kernel == "int8" else 1)
    assert "could not be stored" in out and "Demoted" not in out and str(tmp_path) not in out


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_what_was_not_reached_is_said(made_up, is_cancelled):
    def outcome(*_):
        if is_cancelled:
            raise KeyboardInterrupt
        return "cut"

    with planted_gpu(RTX_30):
        status, out = made_up(outcome, "--minutes", "2")
    assert status == (130 if is_cancelled else 0) and "| cut " in out and "passed" not in out
    assert ("cancelled after" if is_cancelled else "Add `--minutes 4`") in out
    turn, timeout = made_up.turns[0]
    assert timeout <= 120 and turn == pytest.approx(timeout / 2)  # Half is left for int8.


def test_a_kernel_that_ran_out_of_its_turn_gets_the_time_that_is_left(made_up):
    with planted_gpu(RTX_30):
        _, out = made_up(lambda row, _: "cut" if row.kernel == "int8" and len(made_up.turns) < 3 else 1)
    assert "| cut " not in out and len(made_up.turns) == 3


@pytest.mark.parametrize("is_correct", [True, False])
def test_the_transfers_are_reported(monkeypatch, capsys, is_correct):
    def run_worker(rows, device, *_):
        if rows[0].kernel == worker.TRANSFERS:
            vars(rows[0]).update(vars(worker.examine(rows[0], device)))

    result = worker.transfer_check.TransferCheck(is_correct, "", 6.0, 24.0, 0.9)
    monkeypatch.setattr(worker.transfer_check, "check", lambda _: result)
    monkeypatch.setattr(transfers, "can_overlap", lambda _: True)
    monkeypatch.setattr(full, "run_worker", run_worker)
    assert main(list(FULL)) == main([*FULL, "--json"]) == int(not is_correct)
    out = capsys.readouterr().out
    if is_correct:
        assert "24.0 GB/s pinned; 90% of a copy" in out and '"pinned_gbps": 24.0' in out and '"megabytes": 256' in out
    else:
        assert "Transfers: wrong" in out


@pytest.mark.gpu
def test_on_a_gpu(capsys):
    assert main(["doctor", "--full"]) == 0, capsys.readouterr().out
