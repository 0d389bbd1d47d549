"""What a worker of `doctor --full` passes and what it catches, in this process."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from quantloader.cli.doctor import planning, privacy, route_check, tile_check, worker
from quantloader.cli.doctor.tasks import RouteTask, TileTask
from quantloader.ops import devices
from quantloader.ops.kernels import tiles
from quantloader.ops.kernels.backend import load_backend
from quantloader.ops.select import table
from support.doctor_worker import planted_card
from support.emulator import B200, H100, RTX_30, RTX_40, RTX_50

CPU = torch.device("cpu")
SMALL = planning.Sizes((160,), 60, ((128, 256),))


def card(capability, planted=None, **options):
    return planted_card(capability, planted or {}, length_limits=(8, 128), **options)


def outcome(task):
    with torch.inference_mode():
        return worker._outcome(task, CPU)


def route_task(route):
    return RouteTask(route, "torch", "fp8-tensor", (128, 256), "bf16", "auto", (300,))


def planned(dtypes=("bf16", "fp16"), activations="auto"):
    with mock.patch.object(planning, "GPU_SIZES", SMALL):
        groups = planning.route_rows(CPU, planning.backends_of(devices.identify(CPU)), dtypes, activations)
    return [row for group in groups for row in group]


def test_every_route_of_the_table_has_rows_on_some_card():
    found = set()
    for capability in (RTX_30, RTX_40, RTX_50, H100, B200):
        with card(capability):
            found |= {row.task.route for row in planned() if row.outcome.state == "cut"}
    assert found == {"exact", *(route.id for route in table.ROUTES)}


@pytest.mark.parametrize(("capability", "activations"), [(RTX_50, "auto"), (H100, "auto"), (RTX_50, "static")])
def test_sound_routes_pass_with_room_to_spare(capability, activations):
    with card(capability, triton=False):
        results = {row.task: outcome(row.task) for row in planned(activations=activations) if not row.outcome.detail}
    assert {str(task): each.detail for task, each in results.items() if each.state != "passed" or each.detail} == {}
    assert min(each.figures["accuracy_db"] - each.figures["least_db"] for each in results.values()) > 1
    ways = {each.figures["timings"][0]["lora_way"] for each in results.values()}
    assert ways == {"beside", "folded"} | (set() if activations == "static" else {"appended"})


def test_the_longest_rows_raise_no_false_alarm():
    with card(RTX_30, triton=False):
        (task,) = (row.task for row in planned() if row.task.route != "exact" and row.task.format == "fp8-tile")
        found = outcome(replace(task, shape=(256, 13824), tokens=(8,)))
    assert found.figures["accuracy_db"] - found.figures["least_db"] > 2


@pytest.mark.parametrize(
    ("fault", "state", "words"),
    [
        ("nothing", "passed", ""),
        ("misplaced-tile", "wrong", "300 tokens: "),
        ("one-token", "wrong", "one token: off by"),
        ("one-nan", "wrong", "NaN"),
        ("lost-lora", "wrong", "300 tokens with a LoRA"),
        ("raise", "raised", "OSError: cannot open"),
        ("no-memory", "out of memory", "OutOfMemoryError"),
    ],
)
def test_a_planted_fault_is_named(fault, state, words):
    with card(RTX_40, {"routes": [fault]}, triton=False):
        found = outcome(route_task(fault))
    assert found.state == state and words in found.detail


def test_a_card_that_is_lost_is_a_crash():
    lost = mock.patch.object(devices, "synchronize", side_effect=RuntimeError("CUDA error: illegal memory access"))
    with card(RTX_40, {"routes": ["nothing"]}, triton=False), lost:
        found = outcome(route_task("nothing"))
    assert found.state == "crashed" and "illegal memory access" in found.detail


@pytest.mark.parametrize(("free", "state", "tokens"), [(1_300_000, "passed", [256]), (500_000, "out of memory", [])])
def test_a_full_card_gets_fewer_tokens_or_none(free, state, tokens):
    with card(RTX_40, triton=False), mock.patch.object(devices, "free_bytes", lambda _: free):
        found = outcome(route_task("exact"))
    assert (found.state, [each["tokens"] for each in found.figures.get("timings", [])]) == (state, tokens)


def test_stock_runs_its_gemm_and_says_so_when_it_cannot():
    with card(RTX_40, triton=False) as vendor:
        assert outcome(route_task("exact")).detail == "" and vendor.calls == ["tensor"]
        with mock.patch.object(vendor, "_product", side_effect=RuntimeError("no kernel")):
            assert "stock's way warned" in outcome(route_task("exact")).detail
        with mock.patch.object(route_check, "stock_linear", side_effect=ValueError("no layout")):
            found = outcome(route_task("exact"))
    assert found.state == "passed" and found.figures["timings"][0]["stock_seconds"] is None


def tile_task(kernel):
    return TileTask(kernel, tiles.CANDIDATES[kernel][0], None, (128, 256), "bf16", 144)


@pytest.mark.parametrize("kernel", tiles.CANDIDATES)
def test_each_kernels_probes_launch_the_tile_and_notice_a_lost_row(kernel):
    def spoiled(function):
        def call(*args):
            result = function(*args)
            (result[0] if isinstance(result, tuple) else result)[-1:] = 0
            return result

        return call

    with card(RTX_50):
        task = tile_task(kernel)
        task = replace(task, tile=task.tile._replace(warps=16))
        asked = []
        with mock.patch.object(tiles, "default_tile", lambda name, _: asked.append(name) or tiles.CANDIDATES[name][0]):
            found = outcome(task)
        assert (found.state, found.detail) == ("passed", "")
        assert set(asked) <= ({"quantize", "quantize_tokens"} if kernel == "gemm" else set())

        backend = load_backend("triton")
        broken = {name: spoiled(getattr(backend, name)) for name in ("dequantize", "expand", "quantize", "rescale")}
        with (
            mock.patch.object(tile_check, "load_backend", lambda _: replace(backend, **broken)),
            mock.patch.object(tile_check, "Bound", lambda *args, bound=tile_check.Bound: spoiled(bound(*args))),
        ):
            assert outcome(task).state == "wrong"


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
    monkeypatch.setattr(privacy.getpass, "getuser", lambda: "Jo Bloggs")
    monkeypatch.setattr(privacy.platform, "node", lambda: "jo-pc")
    assert privacy.without_private_text(text) == public
