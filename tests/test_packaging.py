"""What gets installed, and what an unfit ComfyUI is told."""

import re
import shutil
import subprocess
import sys
import types
import zipfile

import pytest

import quantloader
from quantloader.nodes import host_version
from support import paths

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROJECT = tomllib.loads((paths.ROOT / "pyproject.toml").read_text(encoding="utf-8"))
SHIPPED_FOLDERS = ("cli", "convert", "example_workflows", "hosts", "loaders", "nodes", "ops", "web")


def shipped_files():
    inside = [path for folder in SHIPPED_FOLDERS for path in (paths.ROOT / folder).rglob("*")]
    files = [path for path in (*paths.ROOT.glob("*.py"), *inside) if path.is_file()]
    return [path.relative_to(paths.ROOT) for path in files if "__pycache__" not in path.parts]


def test_every_folder_of_source_is_shipped():
    assert {path.parent.name for path in paths.ROOT.glob("*/__init__.py")} <= set(SHIPPED_FOLDERS)


def test_a_wheel_holds_every_file_and_runs_the_demo(tmp_path):
    pytest.importorskip("setuptools", "77")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(paths.ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-I", "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
        archive.extractall(site)
    assert held == {f"quantloader/{path.as_posix()}" for path in shipped_files()}

    run = f"import sys; sys.path.insert(0, {str(site)!r}); import quantloader.cli as c; print(c); sys.exit(c.main())"
    demo = subprocess.run([sys.executable, "-I", "-c", run, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert tmp_path.name in demo.stdout and "nvfp4" in demo.stdout


def test_installing_moves_nothing_that_comfyui_owns():
    lines = (paths.ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    required = {line for line in lines if line and not line.startswith("#")}
    declared = set(PROJECT["project"]["dependencies"])
    assert all(re.fullmatch(r"[a-z-]+", name) for name in declared)
    assert required == declared - {"torch"}  # The Manager guards torch, and users install their own build of it.


def test_each_version_is_the_same_wherever_it_stands():
    assert PROJECT["project"]["version"] == quantloader.__version__
    assert re.fullmatch(r"\d+\.\d+\.\d+", quantloader.__version__)  # The Registry takes no other form.
    assert PROJECT["tool"]["comfy"]["requires-comfyui"] == f">={host_version.OLDEST_COMFYUI}"


@pytest.fixture
def nodes_offered(monkeypatch):
    """What a ComfyUI of some version finds when it asks the pack for nodes of the oldest API."""

    def ask(version):
        module = version and types.SimpleNamespace(__version__=version)
        monkeypatch.setitem(sys.modules, "comfyui_version", module)
        try:
            return quantloader.NODE_CLASS_MAPPINGS
        finally:
            del quantloader.NODE_CLASS_MAPPINGS

    return ask


@pytest.mark.parametrize("version", ["0.29.0", "0.29", "0.100.0", "1.0.0", "0.33.0+build.7"])
def test_a_fit_comfyui_goes_on_to_the_entry_point(nodes_offered, version):
    assert nodes_offered(version) is None


@pytest.mark.parametrize("version", ["0.28.9", "0.3.76", None])
def test_an_old_comfyui_is_told_which_version_it_needs(nodes_offered, version, caplog):
    (notice,) = nodes_offered(version).values()
    assert f"needs ComfyUI 0.29.0 or newer, and this {f'is {version}' if version else 'one is older'}" in caplog.text
    assert notice.DESCRIPTION in caplog.text
    with pytest.raises(RuntimeError, match="Update ComfyUI"):
        getattr(notice(), notice.FUNCTION)()


@pytest.mark.parametrize(("kitchen", "said"), [(None, "is not installed"), ("0.2.9", "is 0.2.9")])
def test_a_comfyui_without_its_kitchen_is_told_so(nodes_offered, monkeypatch, kitchen, said):
    if kitchen is None:
        monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    monkeypatch.setattr(host_version.metadata, "version", lambda name: kitchen)
    (notice,) = nodes_offered("0.33.0").values()
    assert f"comfy-kitchen 0.2.22 or newer, and comfy-kitchen {said}" in notice.DESCRIPTION
