"""ComfyUI's own templates that load an FP8 or FP4 file, and what Replace all does wrong on one."""

import json
import re
from functools import cache
from pathlib import Path

import pytest

QUANTIZED = re.compile(r"fp[48].*\.safetensors$|^fp8_e", re.IGNORECASE)
# It is given a whole FP8 checkpoint, and reads only the audio VAE, which is not quantized.
READS_NO_QUANTIZED_WEIGHT = {"LTXVAudioVAELoader"}
OUR_NAMES = {"clip_name1": "clip_name", "text_encoder": "clip_name"}
BUILT_IN_TYPES = {"TripleCLIPLoader": "sd3", "QuadrupleCLIPLoader": "hidream", "LTXAVTextEncoderLoader": "ltxv"}


def saved_nodes(workflow):
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    return [node for graph in graphs for node in graph["nodes"]]


def is_quantized(node):
    values = node.get("widgets_values") or []
    return any(isinstance(value, str) and "\n" not in value and QUANTIZED.search(value) for value in values)


@cache
def templates():
    package = pytest.importorskip("comfyui_workflow_templates_json", reason="no comfyui-workflow-templates-json")
    files = sorted(Path(package.__file__).parent.rglob("*.json"))
    found = {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in files}
    workflows = {name: each for name, each in found.items() if isinstance(each, dict) and "nodes" in each}
    return {name: each for name, each in workflows.items() if any(map(is_quantized, saved_nodes(each)))}


def faults_of_swap(editor, workflow):
    # Bypassed nodes are switched on, or the prompts would not show what becomes of their settings.
    for node in saved_nodes(workflow):
        node["mode"] = 0
    editor.load(workflow)
    before = editor.prompt()
    editor.command("quantloader.ReplaceAllLoaders")
    after = editor.prompt()

    saved = editor.saved()
    subgraphs = {graph["id"] for graph in saved.get("definitions", {}).get("subgraphs", [])}
    for node in filter(is_quantized, saved_nodes(saved)):
        if not node["type"].startswith("QuantLoader") and node["type"] not in subgraphs | READS_NO_QUANTIZED_WEIGHT:
            yield f"{node['type']} was left"
    assert after.keys() == before.keys()
    for id, old in before.items():
        kind, wanted = old.get("class_type"), old["inputs"]
        if after[id].get("class_type") != kind:
            wanted = {OUR_NAMES.get(name, name): value for name, value in wanted.items() if name != "weight_dtype"}
            if kind in BUILT_IN_TYPES:
                wanted["type"] = BUILT_IN_TYPES[kind]
            if after[id]["inputs"]["quantize"] != "none":  # None of the files is here.
                yield f"{kind} {id} quantizes"
        for name, value in wanted.items():
            if after[id]["inputs"].get(name) != value:
                yield f"{name} of {kind} {id} became {after[id]['inputs'].get(name)!r}, from {value!r}"
