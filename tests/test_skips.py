"""CI cannot pass by skipping."""

import pytest

CONFTEST = """
from support.skips import StrictSkips

def pytest_configure(config):
    config.pluginmanager.register(StrictSkips())
"""
TESTS = {
    "gpu": "def test(): pytest.skip('no CUDA device')",
    "host": "def test(): pytest.skip('no ComfyUI: put the pack in its custom_nodes')",
    "producer": "pytest.importorskip('no_such_producer')",
}


@pytest.mark.parametrize(
    ("has_host", "summary"), [(False, "2 skipped, 1 error"), (True, "1 failed, 1 skipped, 1 error")]
)
def test_only_what_the_machine_lacks_may_be_skipped(run_python, tmp_path, has_host, summary):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    for name, body in TESTS.items():
        (tmp_path / f"test_{name}.py").write_text(f"import pytest\n{body}\n")
    if has_host:
        (tmp_path / ".cache/quantloader/hosts/ComfyUI").mkdir(parents=True)
    environment = {"QUANTLOADER_STRICT_SKIPS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COMFYUI_PATH": ""}
    environment |= dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))
    result = run_python("-m", "pytest", "-q", "--continue-on-collection-errors", tmp_path, env=environment)
    assert summary in result.stdout, result.stdout + result.stderr
