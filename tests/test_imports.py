"""Imports run one way, and only the host adapters and the nodes know a host."""

import ast

import pytest

from support.paths import ROOT

RANK = {"nodes": 3, "cli": 3, "convert": 2, "loaders": 1, "ops": 0}
HOSTS = {"comfy", "comfy_api", "comfy_extras", "comfyui_version", "execution", "folder_paths", "nodes", "server"}


def faults(parts, source):
    """`parts` is the module's path below the root."""
    may_know_hosts = parts[0] == "nodes" or parts[:2] == ("loaders", "hosts")
    for statement in ast.walk(ast.parse(source)):
        if isinstance(statement, ast.ImportFrom) and statement.level:
            package = [*parts[: len(parts) - statement.level], *filter(None, (statement.module or "").split("."))]
            for target in package[:1] or [alias.name for alias in statement.names]:
                if target in RANK and target != parts[0] and RANK[target] >= RANK[parts[0]]:
                    yield f"imports {target}"
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            names = [statement.module] if isinstance(statement, ast.ImportFrom) else [a.name for a in statement.names]
            for top in (name.split(".")[0] for name in names):
                if top in HOSTS and not may_know_hosts:
                    yield f"imports the host's {top}"
                elif top not in HOSTS and top in {*RANK, "quantloader"}:
                    yield f"imports {top} absolutely"


@pytest.mark.parametrize("package", RANK)
def test_the_source_follows_the_direction(package):
    files = sorted((ROOT / package).rglob("*.py"))
    found = {str(path): list(faults(path.relative_to(ROOT).parts, path.read_text("utf-8"))) for path in files}
    assert files and not {path: each for path, each in found.items() if each}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("ops/kernels/a.py", "from ...loaders.spec import Reading"),
        ("loaders/a.py", "def f():\n    from .. import convert"),
        ("cli/a.py", "from ..nodes import loaders"),
        ("convert/a.py", "import comfy.utils"),
        ("nodes/a.py", "from ops import routes"),
    ],
)
def test_the_check_catches_each_kind_of_fault(path, source):
    assert len(list(faults(tuple(path.split("/")), source))) == 1
