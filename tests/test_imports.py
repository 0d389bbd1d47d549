"""Imports run one way, among sibling files and folders at every level.

The nodes know ComfyUI's API for nodes, and one folder knows the rest of it.
"""

import ast
import itertools
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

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
        ("ops/kernels/a.py", "from ...loaders.spec import Checkpoint"),
        ("loaders/a.py", "def f():\n    from .. import convert"),
        ("cli/a.py", "from ..nodes import loaders"),
        ("convert/a.py", "import comfy.utils"),
        ("nodes/a.py", "from comfy_execution.progress import get_progress_state"),
        ("hosts/wanvideo/a.py", "import comfy.model_management"),
        ("nodes/a.py", "from ops import linear"),
    ],
)
def test_the_check_catches_each_kind_of_fault(path, source):
    assert len(list(faults(tuple(path.split("/")), source))) == 1


def imported(module, source, modules):
    """The modules that `source` imports, inside functions and for annotations too. Each is a path below the root."""
    for statement in ast.walk(ast.parse(source)):
        if isinstance(statement, ast.ImportFrom) and statement.level:
            origin = (*module[: -statement.level], *filter(None, (statement.module or "").split(".")))
            for alias in statement.names:
                named = (*origin, alias.name)
                choices = named, (*named, "__init__"), origin, (*origin, "__init__")
                yield next((choice for choice in choices if choice in modules), origin)


def cycles(sources):
    """One cycle of each folder that has any, as the imports that make it. A folder's `__init__` is one of its files."""
    by_module = {tuple(path.removesuffix(".py").split("/")): source for path, source in sources.items()}
    folders = defaultdict(lambda: defaultdict(dict))
    for module, source in by_module.items():
        for target in imported(module, source, by_module):
            for depth, (ours, theirs) in enumerate(zip(module, target, strict=False)):
                if ours != theirs:
                    folders[module[:depth]][theirs][ours] = f"{'/'.join(module)} imports {'/'.join(target)}"
                    break
    for importers in folders.values():
        try:
            TopologicalSorter(importers).prepare()
        except CycleError as error:
            names = error.args[1]
            yield sorted(importers[theirs][ours] for ours, theirs in itertools.pairwise(names))


def test_no_file_or_folder_is_in_a_cycle_with_its_siblings():
    files = [path for package in RANK for path in (ROOT / package).rglob("*.py")]
    found = list(cycles({path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in files}))
    assert not found, "\n".join(map("; ".join, found))


@pytest.mark.parametrize(
    ("sources", "length"),
    [
        ({"a/x.py": "from .y import f", "a/y.py": "def f():\n    from . import x"}, 2),
        ({"a/x.py": "from .y import f", "a/y.py": "from .z import f", "a/z.py": "from .x import f"}, 3),
        ({"a/b/x.py": "from ..c.x import f", "a/b/y.py": "", "a/c/x.py": "", "a/c/y.py": "from ..b import y"}, 2),
        ({"a/x.py": "from .b.y import f", "a/b/y.py": "", "a/b/z.py": "if TYPE_CHECKING:\n    from ..x import T"}, 2),
        ({"a/__init__.py": "from .x import f", "a/x.py": "from . import LIMIT"}, 2),
        ({"a/__init__.py": "from .x import f", "a/x.py": "from . import y", "a/y.py": ""}, 0),
    ],
    ids=["files", "three files", "folders", "a file and a folder", "a package and its file", "none"],
)
def test_the_check_catches_each_kind_of_cycle(sources, length):
    assert sum(map(len, cycles(sources))) == length
