"""What happens when WanVideoWrapper is absent or has changed, and the moves that a CPU server cannot show."""

import ast

import pytest
import torch

from quantloader.hosts.wanvideo.internals.checks import SUPPORTED_VERSION, WrapperError
from quantloader.hosts.wanvideo.internals.loader import StockLoader
from quantloader.hosts.wanvideo.linear import WanLinear
from quantloader.ops.scheme import Scheme
from quantloader.ops.tensor.layout import wrap
from support import paths, wan_variants
from support.random_weights import random_weight
from support.reference import relative_error
from support.server import PromptFailed, node
from support.wrapper import add_pair, our_loader


def test_without_the_wrapper_the_node_loads_and_says_what_to_install(server):
    name, _ = add_pair(server, "for-the-wrapper", wan_variants.t2v(1))
    info = server.request("/object_info")
    assert "WanVideoModelLoader" not in info and "QuantLoaderModel" in info
    assert "sageattn" in info["QuantLoaderWanVideoModel"]["input"]["optional"]["attention_mode"][1]["options"]
    with pytest.raises(PromptFailed, match=r"needs ComfyUI-WanVideoWrapper.*Install it with ComfyUI Manager"):
        server.run({"loader": our_loader(name), "end": node("PreviewAny", source=["loader", 0])})


class ReadsFilesAnotherWay:
    def loadmodel(self, model, quantization):
        return self.read(model)


class RenamedAnInput:
    def loadmodel(self, checkpoint, quantization):
        return self.load_torch_file, self._replace_linear, self.add_lora_weights, self.folder_paths


class LoadsWeightsAnotherWay:
    def loadmodel(self, model, quantization):
        return self.load_torch_file, self._replace_linear, self.add_lora_weights, self.folder_paths


@pytest.mark.parametrize(
    ("loader", "change"),
    [
        (object, "no longer uses load_torch_file"),
        (ReadsFilesAnotherWay, "no longer uses load_torch_file"),
        (RenamedAnInput, "no input named model"),
        (LoadsWeightsAnotherWay, "loads weights in a new way"),
    ],
)
def test_changed_internals_are_named_with_the_supported_version(loader, change):
    with pytest.raises(WrapperError, match=f"version {SUPPORTED_VERSION}.*{change}"):
        StockLoader({"model": "wan.safetensors"}, {"WanVideoModelLoader": loader})


def private_reads(source):
    """Attributes of the wrapper's objects that torch's modules and ComfyUI's patchers do not all have."""
    from comfy.model_patcher import ModelPatcher

    public = {"transformer": dir(torch.nn.Module), "patcher": [*dir(ModelPatcher), "load_device"]}
    for found in ast.walk(ast.parse(source)):
        if isinstance(found, ast.Attribute):
            owner = ast.unparse(found.value).rpartition(".")[2].lstrip("_")
            if owner in public and found.attr not in public[owner]:
                yield f"{owner}.{found.attr}"
        elif isinstance(found, ast.Subscript) and ast.unparse(found.value).endswith(("kwargs", "inputs")):
            yield ast.unparse(found)


def test_only_the_internals_package_looks_inside_the_wrapper():
    files = [*(paths.ROOT / "loaders/hosts/wanvideo").glob("*.py"), paths.ROOT / "nodes/wanvideo.py"]
    assert [read for path in files for read in private_reads(path.read_text("utf-8"))] == []
    assert len(list(private_reads("self._patcher.model, current.transformer.blocks, current.kwargs['t']"))) == 3


@torch.inference_mode()
def test_an_input_of_another_dtype_keeps_the_kernel_and_one_graph(kernel_calls):
    packed, truth = random_weight(Scheme("nvfp4", "e2m1", (32, 64)))
    layer = WanLinear(wrap(packed, torch.bfloat16), False, None, torch.zeros(()))
    x = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0))
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        assert relative_error(run(x), x.double() @ truth.T) < 1e-5
        assert kernel_calls().total() == 1


@torch.inference_mode()
def test_a_swapped_out_layer_goes_back_to_the_loaded_weight_with_no_copy():
    packed, _ = random_weight(Scheme("nvfp4", "e2m1", (32, 64)))
    layer = WanLinear(wrap(packed, torch.float32), False, None, torch.zeros(()))

    layer.to("meta")
    assert layer.weight._qdata.is_meta and layer.weight._params.block_scale.is_meta
    layer.to(torch.bfloat16)
    assert layer.weight.is_meta
    layer.to_empty(device="cpu")  # Nothing can be copied back from the meta device.

    assert layer.weight._qdata is packed.qdata and layer.weight.dtype == torch.bfloat16
    assert torch.equal(layer.weight._params.block_scale, packed.block_scale)
