"""Runs the host tests in ComfyUI's own Python when this one lacks its packages, and reports them here."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from . import paths

HOST_TESTS = paths.ROOT / "tests" / "hosts"
_RELAYED = "QUANTLOADER_RELAYED_TESTS"
_MARK = "\x1erelayed "
# Our pytest goes last on the path, so that ComfyUI's torch and comfy-kitchen are the ones tested.
_BOOTSTRAP = "import sys; sys.path[:] = [p for p in sys.path if p] + [{site!r}]; import pytest; sys.exit(pytest.main())"


def can_import_host():
    return paths.COMFYUI is not None and all(map(importlib.util.find_spec, ("comfy_aimdo", "torchsde", "aiohttp")))


def host_python():
    if paths.COMFYUI is None or _RELAYED in os.environ:
        return None
    places = (".venv/bin/python", ".venv/Scripts/python.exe", "venv/bin/python", "venv/Scripts/python.exe")
    candidates = [paths.COMFYUI / place for place in (*places, "../python_embeded/python.exe")]
    return next((candidate for candidate in candidates if candidate.is_file()), None)


class _Elsewhere(pytest.Item):
    """Stands for one file of host tests that this Python cannot import."""

    def runtest(self):
        if paths.COMFYUI is None:
            pytest.skip("no ComfyUI: put the pack in its custom_nodes, or set COMFYUI_PATH")
        pytest.skip("this Python lacks ComfyUI's packages: run the tests with ComfyUI's own")

    def reportinfo(self):
        return self.path, 0, self.name


class _HostFile(pytest.File):
    def collect(self):
        yield _Elsewhere.from_parent(self, name="host tests")


class HostRelay:
    def __init__(self, config):
        self.config, self.files = config, []

    def pytest_pycollect_makemodule(self, module_path, parent):
        if HOST_TESTS in module_path.parents and not can_import_host():
            return _HostFile.from_parent(parent, path=module_path)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        # Taken out before -k and -m apply: the other Python applies them to the real tests.
        self.files = [str(item.path) for item in items if isinstance(item, _Elsewhere)] if host_python() else []
        items[:] = [item for item in items if str(item.path) not in self.files]
        return (yield)

    def pytest_runtest_logreport(self, report):
        if _RELAYED in os.environ:
            data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
            print(f"\n{_MARK}{json.dumps(data)}", file=sys.__stdout__, flush=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        result = yield
        if self.files and not self.config.option.collectonly:
            self._relay(session)
        return result

    def _relay(self, session):
        command = [host_python(), "-c", _BOOTSTRAP.format(site=str(Path(pytest.__file__).parents[1])), "-q"]
        command += ["-k", self.config.option.keyword, "-m", self.config.option.markexpr, *self.files]
        environment = os.environ | {_RELAYED: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        failed_before = session.testsfailed
        with (
            tempfile.TemporaryFile("w+", encoding="utf-8") as rest,
            subprocess.Popen(command, cwd=paths.ROOT, env=environment, **streams) as child,
        ):
            for line in child.stdout:
                if line.startswith(_MARK):
                    self._replay(session, json.loads(line[len(_MARK) :]))
                else:
                    rest.write(line)
            if child.wait() not in (0, pytest.ExitCode.NO_TESTS_COLLECTED) and session.testsfailed == failed_before:
                rest.seek(0)
                raise session.Failed(f"ComfyUI's Python could not run the host tests:\n{rest.read()[-4000:]}")

    def _replay(self, session, data):
        report = self.config.hook.pytest_report_from_serializable(config=self.config, data=data)
        if isinstance(report.longrepr, list):  # JSON has no tuples, and a skip's reason must be one.
            report.longrepr = tuple(report.longrepr)
        if report.when == "setup":
            session.testscollected += 1
            self.config.hook.pytest_runtest_logstart(nodeid=report.nodeid, location=report.location)
        self.config.hook.pytest_runtest_logreport(report=report)
