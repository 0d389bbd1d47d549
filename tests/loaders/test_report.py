import json

import pytest
from safetensors.torch import save_file

import quantloader
from quantloader.convert import convert
from support import models
from support.emulator import emulate


def test_inspect_says_how_a_converted_file_was_made(tmp_path):
    source, output = tmp_path / "source.safetensors", tmp_path / "converted.safetensors"
    save_file(models.wan(blocks=1, text=8), source)
    assert quantloader.inspect(source, device="cpu").to_dict()["provenance"] is None
    convert(source, output, "fp8-tensor")
    report = quantloader.inspect(output, device="cpu")
    made = json.loads(json.dumps(report.to_dict()))["provenance"]
    assert made["record"]["format"] == "fp8-tensor" and made["lines"][0].startswith("Recipe: fp8-tensor")
    assert all(line in report.text() for line in made["lines"])


@pytest.mark.parametrize("kitchen_cuda", [True, False])
def test_an_integer_format_without_kitchens_cuda_kernels_is_reported_as_slow(tmp_path, kitchen_cuda):
    save_file(models.wan(blocks=1, text=8), path := tmp_path / "model.safetensors")
    with emulate((8, 6), triton=False, kitchen_cuda=kitchen_cuda):
        group = quantloader.inspect(path, device="cpu", quantize="int8-convrot").groups[0]
    assert (group.route, group.fallback, "cu130" in group.remedy) == ("host", not kitchen_cuda, not kitchen_cuda)
