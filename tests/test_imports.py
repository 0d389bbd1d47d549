"""Imports run one way. The nodes know ComfyUI's API for nodes, and one folder knows the rest of it."""

import ast

import pytest

from support.paths import ROOT

RANK = {"nodes": 3, "cli": 3, "convert": 2, "hosts": 2, "loaders": 1, "ops": 0}
NODE_API = {"comfy_api", "comfy_execution.graph_utils", "comfyui_version", "folder_paths", "nodes", "server"}
COMFYUI = {"comfy", "comfy_aimdo", "comfy_execution", "comfy_extras", "execution", *NODE_API}


def may_import(parts, module):
    if parts[:2] == ("hosts", "comfyui"):
        return True
    return parts[0] == "nodes" and (module in NODE_API or module.split(".")[0] in NODE_API)


def faults(parts, source):
    """`parts` is the module's path below the root."""
    for statement in ast.walk(ast.parse(source)):
        if isinstance(statement, ast.ImportFrom) and statement.level:
            package = [*parts[: len(parts) - statement.level], *filter(None, (statement.module or "").split("."))]
            for target in package[:1] or [alias.name for alias in statement.names]:
                if target in RANK and target != parts[0] and RANK[target] >= RANK[parts[0]]:
                    yield f"imports {target}"
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            names = [statement.module] if isinstance(statement, ast.ImportFrom) else [a.name for a in statement.names]
            for name in names:
                top = name.split(".")[0]
                if top in COMFYUI and not may_import(parts, name):
                    yield f"imports ComfyUI's {name}"
                elif top not in COMFYUI and top in {*RANK, "quantloader"}:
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
        ("nodes/a.py", "from comfy_execution.progress import get_progress_state"),
        ("hosts/wanvideo/a.py", "import comfy.model_management"),
        ("nodes/a.py", "from ops import routes"),
    ],
)
def test_the_check_catches_each_kind_of_fault(path, source):
    assert len(list(faults(tuple(path.split("/")), source))) == 1
