import json

from safetensors.torch import save_file

import quantloader
from quantloader.convert import convert
from support import models


def test_inspect_says_how_a_converted_file_was_made(tmp_path):
    source, output = tmp_path / "source.safetensors", tmp_path / "converted.safetensors"
    save_file(models.wan(blocks=1, text=8), source)
    assert quantloader.inspect(source, device="cpu").to_dict()["provenance"] is None
    convert(source, output, "fp8-tensor")
    report = quantloader.inspect(output, device="cpu")
    made = json.loads(json.dumps(report.to_dict()))["provenance"]
    assert made["record"]["format"] == "fp8-tensor" and made["lines"][0].startswith("Recipe: fp8-tensor")
    assert all(line in report.text() for line in made["lines"])
