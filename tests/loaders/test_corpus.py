"""Files that the producers' own code wrote, against the values that their own code gives."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import quantloader
from support import paths
from support.reference import relative_error

CASES = json.loads((paths.CORPUS / "manifest.json").read_text())["cases"] if paths.CORPUS else {"none": {}}


def assert_matches(path, case, corpus):
    state = quantloader.load_state_dict(path, torch.float32, matmul="exact")
    for key, expected in load_file(corpus / case / "expected.safetensors").items():
        rows, columns = expected.shape
        weight, tolerance = state[key], 1e-5 if expected.dtype == torch.float32 else 5e-3
        assert relative_error(weight.dequantize()[:rows, :columns], expected) < tolerance, key
        inputs = torch.randn(3, weight.shape[1], generator=torch.Generator().manual_seed(0))
        outputs = F.linear(inputs, weight)[:, :rows]
        assert relative_error(outputs, inputs[:, :columns] @ expected.float().T) < tolerance, key
    assert {key.rpartition(".")[2] for key in state} <= {"weight", "bias", "pre_quant_scale"}


@pytest.mark.parametrize("case", CASES)
def test_case_matches_its_producer(case, corpus):
    assert_matches(corpus / case, case, corpus)
    assert not quantloader.inspect(corpus / case, device="cpu").warnings


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("case", CASES)
def test_case_matches_in_bfloat16_with_the_default_options(case, mode, corpus):
    with mode():
        state = quantloader.load_state_dict(corpus / case / "model.safetensors")
        for key, expected in load_file(corpus / case / "expected.safetensors").items():
            (rows, columns), weight = expected.shape, state[key]
            assert weight.dtype == torch.bfloat16
            assert relative_error(weight.dequantize()[:rows, :columns], expected) < 5e-3, key
            inputs = torch.randn(2, 3, weight.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
            integer = CASES[case]["layers"][key.removesuffix(".weight")]["scheme"].startswith("int8")
            wanted = inputs[..., :columns].float() @ expected.float().T
            assert relative_error(F.linear(inputs, weight)[..., :rows], wanted) < (0.03 if integer else 8e-3), key


@pytest.mark.parametrize("case", CASES)
def test_case_matches_alone_and_beside_each_foreign_sidecar(case, corpus, tmp_path):
    for name in ("download.safetensors", "another model.safetensors"):
        shutil.copyfile(corpus / case / "model.safetensors", tmp_path / name)
    assert_matches(tmp_path / "download.safetensors", case, corpus)
    # With an exporter's file name, only the sidecar's content shows that it is another model's.
    path = (tmp_path / "download.safetensors").rename(tmp_path / "model.safetensors")
    for sidecar in sorted(corpus.glob("*/config.json")):
        shutil.copyfile(sidecar, tmp_path / "config.json")
        assert_matches(path, case, corpus)
