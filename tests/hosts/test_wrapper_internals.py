"""What happens when WanVideoWrapper is absent or has changed, and the moves that a CPU server cannot show."""

import ast

import comfy.model_management as host
import pytest
import torch

from quantloader.hosts.comfyui import pinning
from quantloader.hosts.wanvideo import block_swap
from quantloader.hosts.wanvideo.internals.loader import StockLoader
from quantloader.hosts.wanvideo.internals.model import SUPPORTED_VERSION, WrapperError
from quantloader.hosts.wanvideo.linear import WanLinear
from quantloader.ops.scheme import Scheme
from quantloader.ops.tensor.layout import wrap
from quantloader.ops.transfers import CopyStream, Transfer
from support import paths, wan_variants
from support.random_weights import random_weight
from support.reference import relative_error
from support.server import PromptFailed, node
from support.strict_streams import GPU, Race, strict_streams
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
    files = [*(paths.ROOT / "hosts/wanvideo").glob("*.py"), paths.ROOT / "nodes/wanvideo.py"]
    assert len(files) > 5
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


@torch.inference_mode()
def test_the_layer_key_is_renewed_exactly_when_the_weight_gets_other_values():
    first, second = (wrap(random_weight(Scheme("fp8", "e4m3", (32, 64)), seed)[0], torch.float32) for seed in (0, 1))
    layer = WanLinear(first, False, None, torch.zeros(()))

    def renews(step, *arguments):
        key = layer.layer_key
        step(*arguments)
        return layer.layer_key is not key

    def load(source):  # As the wrapper's `load_weights` does.
        value = layer.switch_to(source).to(GPU)
        layer._parameters["weight"] = type(layer.own_weight)(value, requires_grad=False)

    def assign(weight):
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)

    assert not any([renews(load, first), renews(layer.to, torch.bfloat16), renews(layer.to, GPU), renews(load, first)])
    assert not any([renews(assign, torch.empty_like(first, device="meta")), renews(load, first)])  # force_offload
    assert renews(load, second) and not renews(load, second) and renews(load, first)
    assert renews(assign, second) and renews(load, first)
    assert torch.equal(layer.weight.dequantize(), first.dequantize())


@pytest.fixture
def pinnable(monkeypatch):
    monkeypatch.setattr(host, "MAX_PINNED_MEMORY", 2**30)
    monkeypatch.setattr(pinning, "_spare_ram", lambda: 2**30)
    return wrap(random_weight(Scheme("nvfp4", "e2m1", (32, 64)))[0], torch.float32)


def test_comfyui_counts_a_pinned_copy_for_as_long_as_it_lives(pinnable):
    before = host.TOTAL_PINNED_MEMORY
    with strict_streams() as gpu:
        copy = block_swap.PinnedCopy(pinnable, CopyStream(GPU))
        assert host.TOTAL_PINNED_MEMORY - before == sum(gpu.pinned.values()) > 0
        assert torch.equal(copy.weight.dequantize(), pinnable.dequantize())
        del copy
        assert not gpu.pinned
    with strict_streams(pinnable_bytes=0), pytest.raises(pinning.PinningFailed, match="driver refused"):
        block_swap.PinnedCopy(pinnable, CopyStream(GPU))
    assert before == host.TOTAL_PINNED_MEMORY


def test_unpinning_has_to_wait_for_the_copy(pinnable):
    with pytest.raises(Race, match="unpinned while a copy"), strict_streams() as gpu:
        gpu.copying.synchronize = lambda: None
        copy = block_swap.PinnedCopy(pinnable, CopyStream(GPU))
        transfer = Transfer([copy.weight], CopyStream(GPU))
        transfer.send(0, copy.weight)
        transfer.take()
        del copy


def test_nothing_is_pinned_under_disable_pinned_memory(pinnable, monkeypatch):
    monkeypatch.setattr(pinning.args, "disable_pinned_memory", True)
    with strict_streams() as gpu:
        pins = block_swap.Pins(CopyStream(GPU))
        assert pins.add(torch.nn.Identity(), pinnable) is pinnable and not pins.refusal and not gpu.pinned
