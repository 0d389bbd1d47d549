"""Each architecture through our loader with a LoRA on every quantized layer, against stock on the same values."""

import comfy.sd
import pytest
import torch
from comfy.weight_adapter import LoRAAdapter

from quantloader.hosts.comfyui.linear import packed_layers
from quantloader.hosts.model_reports import latest_report
from quantloader.loaders.options import Options
from support.architectures import narrow
from support.native import load
from support.reference import relative_error

pytestmark = pytest.mark.usefixtures("like_a_prompt")


@pytest.mark.parametrize("name", narrow.MODELS)
def test_no_lora_is_lost_and_no_warning_is_false(tmp_path, name):
    path, generator = tmp_path / "source.safetensors", torch.Generator().manual_seed(0)
    with narrow.narrowed(name):
        narrow.write(name, path)
        ours, twin = load(path, quantize="fp8-tensor"), comfy.sd.load_diffusion_model(str(path))
        loras = {}
        for key, layer in packed_layers(ours.model).items():
            values = layer.weight.dequantize()
            twin.model.get_parameter(key).data = values
            up, down = (torch.randn(*shape, generator=generator) for shape in ((len(values), 2), (2, values.shape[1])))
            loras[key] = LoRAAdapter(set(), (up * values.std() / 10, down, None, None, None, None))
        plain = narrow.sample(twin, name)
        ours, twin = ours.clone(), twin.clone()
        assert len(ours.add_patches(loras)) == len(twin.add_patches(loras)) > 0
        assert relative_error(narrow.sample(ours, name) - plain, narrow.sample(twin, name) - plain) < 0.01
    report = latest_report(str(path), Options(quantize="fp8-tensor"))
    assert not report.warnings and report.loras == {"side branch": len(loras)}
    path.unlink()
