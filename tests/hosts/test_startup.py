"""Loading the pack as ComfyUI does, from a folder whose name is not a Python name."""

import json
import re

from support import paths

LOAD = """
import asyncio, json, sys
import support.comfy_host, nodes, server
before = set(sys.modules)
assert asyncio.run(nodes.load_custom_node(sys.argv[1]))
files = {name: getattr(sys.modules[name], "__file__", None) for name in set(sys.modules) - before}
print(json.dumps([files, [name for name in nodes.NODE_CLASS_MAPPINGS if name.startswith("QuantLoader")]]))
"""


def test_starting_imports_no_kernel_and_no_triton(run_python, tmp_path):
    pack = tmp_path / "ComfyUI-quantloader@0.1"
    paths.link(paths.ROOT, pack)
    result = run_python("-c", LOAD, pack)
    assert result.returncode == 0, result.stderr
    imported, node_ids = json.loads(result.stdout.splitlines()[-1])
    assert sorted(node_ids) == sorted(page.stem for page in (paths.ROOT / "web/docs").glob("*.md"))

    sources = {str(path): path.read_text(encoding="utf-8") for path in (pack / "ops").rglob("*.py")}
    using_triton = {path for path, text in sources.items() if re.search(r"^(import|from) triton", text, re.MULTILINE)}
    assert using_triton and sources.keys() & imported.values()  # Or the checks below could not fail.
    assert not using_triton & set(imported.values())
    assert not [name for name in imported if name.startswith("triton") or name.endswith("ops.select")]
