"""Small files in the layouts of published checkpoints and of bug reports. Each does what its manifest says."""

import json

import pytest
import torch
from safetensors.torch import load_file

import quantloader
from support import paths
from support.reference import relative_error

FOLDER = paths.CORPUS and paths.CORPUS.parent / "published"
MANIFEST = FOLDER and FOLDER / "manifest.json"
CASES = json.loads(MANIFEST.read_text())["cases"] if MANIFEST and MANIFEST.is_file() else {}
# What we do where the manifest leaves a choice.
REFUSED = {"sdnq_fp8_hadamard": "rotated.*use_hadamard", "comfy_quant_all_nul": "unfinished.*Download the file again"}
WARNED = {"sglang_swap_nibbles_true": "swap_weight_nibbles"}


@pytest.mark.skipif(not CASES, reason="no published samples beside the reference corpus")
@pytest.mark.parametrize("case", CASES or ["none"])
def test_sample(case):
    path, must = FOLDER / case / "model.safetensors", CASES[case]["must"]
    if case in REFUSED:
        assert "refuse" in must
        with pytest.raises(quantloader.CheckpointError, match=REFUSED[case]):
            quantloader.load_state_dict(path)
        return
    assert "load" in must
    state = quantloader.load_state_dict(path, torch.float32)
    for key, expected in load_file(FOLDER / case / "expected.safetensors").items():
        assert relative_error(state[key].dequantize(), expected) < 1e-6, key
    warnings = [notice.message for notice in quantloader.inspect(path, device="cpu").warnings]
    if case in WARNED:
        assert "warn" in must and WARNED[case] in warnings[0]
    else:
        assert not warnings
