import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from support import paths
from support.host_relay import HostRelay, can_import_host
from support.parallel import Parallel
from support.skips import StrictSkips

paths.import_checkout()
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if can_import_host():
    import support.comfy_host  # noqa: F401


def pytest_configure(config):
    config.pluginmanager.register(HostRelay(config))
    config.pluginmanager.register(Parallel(config))
    config.pluginmanager.register(StrictSkips())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the settings of emulated GPUs out of the user's own folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTLOADER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def kernel_calls():
    """A function that gives the calls that each kernel took since it was last called."""
    from quantloader.ops.select import selector

    seen = selector.call_totals()

    def since_last():
        nonlocal seen
        before, seen = seen, selector.call_totals()
        return Counter(seen - before)

    return since_last


@pytest.fixture(scope="session")
def corpus():
    if paths.CORPUS is None:
        pytest.skip("no reference corpus: set QUANTLOADER_CORPUS")
    return paths.CORPUS


@pytest.fixture(scope="session")
def run_python(tmp_path_factory):
    """Runs a fresh Python in which `quantloader` is this checkout and `support` can be imported."""
    folder = tmp_path_factory.mktemp("site")
    paths.link(paths.ROOT, folder / "quantloader")
    search = os.pathsep.join(filter(None, [str(folder), str(paths.ROOT / "tests"), os.environ.get("PYTHONPATH")]))

    def run(*arguments, env=None, timeout=900):
        environment = os.environ | {"PYTHONPATH": search} | (env or {})
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=timeout)

    return run
