"""The relay reports every host test once, and cannot pass when ComfyUI's Python fails."""

import shutil
import sys

import pytest

from support.paths import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for ComfyUI's Python is a shell script")

CONFTEST = """
import os
from support import host_relay, parallel

host_relay.can_import_host = lambda: "IS_HOST" in os.environ

def pytest_configure(config):
    config.pluginmanager.register(host_relay.HostRelay(config))
    config.pluginmanager.register(parallel.Parallel(config))
"""
HOST_TESTS = """
import os, subprocess, sys, pytest

def test_passes():
    assert os.environ["IS_HOST"]
    subprocess.run([os.environ["IS_HOST"], "-c", "import pluggy"], check=True)

def test_fails(): assert 6 == 7
def test_skips(): pytest.skip("not today")

@pytest.mark.release
def test_slow(): pass
"""


@pytest.fixture
def relay(run_python, tmp_path):
    """Runs a project of one local and some host tests. Its host's Python has no packages of its own."""
    tests, python = tmp_path / "tests", tmp_path / "host/.venv/bin/python"
    for folder in (tests / "support", tests / "hosts", tmp_path / "host/comfy"):
        folder.mkdir(parents=True)
    for name in ("__init__", "host_relay", "parallel", "paths"):
        shutil.copy(ROOT / f"tests/support/{name}.py", tests / "support")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tests / "conftest.py").write_text(CONFTEST)
    (tests / "test_local.py").write_text("def test(): pass")
    (tmp_path / "host/comfy/sd.py").touch()
    bare = tmp_path / "bare"
    assert run_python("-m", "venv", "--without-pip", bare).returncode == 0
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nIS_HOST="{bare}/bin/python" exec "{bare}/bin/python" "$@"\n')
    python.chmod(0o755)

    def run(*options, host_tests=HOST_TESTS):
        (tests / "hosts/test_host.py").write_text(host_tests)
        start = f"import os, sys, pytest; os.chdir({str(tmp_path)!r}); sys.exit(pytest.main())"
        environment = {"COMFYUI_PATH": str(tmp_path / "host"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        environment |= {"PYTHONPATH": "", "PYTEST_ADDOPTS": ""}
        return run_python("-c", start, "-q", *options, env=environment)

    return run


@pytest.mark.parametrize("options", [(), ("-p", "xdist.plugin", "-n", "2")], ids=["alone", "in parallel"])
def test_each_result_arrives_once(relay, options):
    result = relay(*options)
    assert result.returncode == 1 and "1 failed, 2 passed, 1 skipped" in result.stdout, result.stdout + result.stderr
    assert "assert 6 == 7" in result.stdout and "not today" in result.stdout


def test_the_markers_apply_there(relay):
    result = relay("-m", "release")
    assert result.returncode == 0 and "1 passed, 1 deselected" in result.stdout, result.stdout


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("import os\ndef test_fails(): assert False\ndef test_dies(): os._exit(77)", "with status 77"),
    ],
)
def test_a_host_that_breaks_fails_the_run_and_says_why(relay, source, said):
    result = relay(host_tests=source)
    assert result.returncode == 1 and said in result.stdout, result.stdout
