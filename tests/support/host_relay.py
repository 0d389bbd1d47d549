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
_FILES = "quantloader_host_files"
# Our packages go last on the path: ComfyUI's torch and comfy-kitchen are tested, and ours supply pytest and the rest.
_ADD_PACKAGES = f"import sys; sys.path.append({str(Path(pytest.__file__).parents[1])!r})"
_BOOTSTRAP = f"{_ADD_PACKAGES}; sys.path[:] = filter(None, sys.path); import pytest; sys.exit(pytest.main())"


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

    def pytest_collection_finish(self):
        if hasattr(self.config, "workeroutput"):  # Under xdist the workers collect, and the controller relays.
            self.config.workeroutput[_FILES], self.files = self.files, []

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.files = getattr(node, "workeroutput", {}).get(_FILES, self.files)

    def pytest_runtest_logreport(self, report):
        if _RELAYED in os.environ and not hasattr(self.config, "workerinput"):
            data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
            data.pop("node", None)  # xdist's handle on the worker.
            print(f"\n{_MARK}{json.dumps(data)}", file=sys.__stdout__, flush=True)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.pytest_runtest_logreport(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        result = yield
        if self.files and not self.config.option.collectonly:
            with tempfile.TemporaryDirectory() as folder:
                self._relay(session, Path(folder))
        return result

    def _command(self):
        option = self.config.option
        command = [host_python(), "-c", _BOOTSTRAP, "-q", "-k", option.keyword, "-m", option.markexpr]
        if option.maxfail:
            command += ["--maxfail", str(option.maxfail)]
        if workers := self.config.getoption("numprocesses", None):
            command += ["-p", "xdist.plugin", "-n", str(workers)]
        return [*command, *self.files]

    def _relay(self, session, folder):
        # The servers and other Pythons that the tests start get our packages too.
        (folder / "sitecustomize.py").write_text(_ADD_PACKAGES, "utf-8")
        search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
        environment = os.environ | {_RELAYED: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": search}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        failed_before, other_lines = session.testsfailed, []
        with subprocess.Popen(self._command(), cwd=paths.ROOT, env=environment, **streams) as child:
            for line in child.stdout:
                if line.startswith(_MARK):
                    self._replay(session, json.loads(line[len(_MARK) :]))
                else:
                    other_lines.append(line)

        expected = [pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED]
        if session.testsfailed > failed_before:
            expected = [pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED]
        if child.returncode not in expected:
            output = "".join(other_lines)[-4000:]
            session.shouldfail = f"ComfyUI's Python ended the host tests with status {child.returncode}:\n{output}"
            raise session.Failed(session.shouldfail)

    def _replay(self, session, data):
        report = self.config.hook.pytest_report_from_serializable(config=self.config, data=data)
        if isinstance(report.longrepr, list):  # JSON has no tuples, and a skip's reason must be one.
            report.longrepr = tuple(report.longrepr)
        if report.when == "collect":
            self.config.hook.pytest_collectreport(report=report)
            return
        if report.when == "setup":
            session.testscollected += 1
            self.config.hook.pytest_runtest_logstart(nodeid=report.nodeid, location=report.location)
        self.config.hook.pytest_runtest_logreport(report=report)
