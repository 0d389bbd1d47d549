"""Every model that both ComfyUI and diffusers have, from one to the other and back."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quantloader import CheckpointError, load_model
from quantloader.convert import convert
from quantloader.loaders.families import FAMILIES
from quantloader.loaders.families.renaming import find_original_model, native_names
from quantloader.loaders.reading.reader import read_checkpoint
from support.model_pairs import PAIRS
from support.reference import relative_error

diffusers = pytest.importorskip("diffusers")

LARGE = ("MiniMax Music 3", "Mochi", "HunyuanImage", "Wan Animate 2", "HiDream")
ONE_WAY = ("ACE-Step 1.5", "Stable Audio", "Stable Audio 3", "MiniMax Music 3")
TABLE_OF = {"SD 1.5": "Stable Diffusion", "SDXL": "Stable Diffusion"}


def make_case(name, folder):
    """ComfyUI's model and its file, and diffusers' model with that file loaded."""
    pair = PAIRS[name]
    ours, theirs = pair.build_comfy(), pair.build_diffusers()
    state = {pair.prefix + key: tensor.contiguous() for key, tensor in ours.state_dict().items()} | pair.beside
    path = folder / "comfy.safetensors"
    save_file(state, path, pair.header and {"config": json.dumps({"transformer": pair.header})})
    report = load_model(theirs, path)
    theirs.save_pretrained(folder / "transformer")
    return SimpleNamespace(**locals())


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.release) if name in LARGE else name for name in PAIRS]
)
def case(request, tmp_path_factory):
    return make_case(request.param, tmp_path_factory.mktemp("pair"))


def respelled(state):
    """ComfyUI takes a norm's scale under either name."""
    return {re.sub(r"\.scale$", ".weight", key): tensor for key, tensor in state.items()}


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    assert [key for key in expected if not torch.equal(actual[key], expected[key])] == []


def test_every_table_has_a_pair():
    tables = {model.name for family in FAMILIES for model in family.diffusers}
    assert tables == {TABLE_OF.get(name, name) for name in PAIRS}


@torch.no_grad()
def test_diffusers_gets_the_same_model(case):
    assert not case.report.warnings
    if callable(case.pair.truth):
        assert relative_error(*case.pair.truth(case.ours, case.theirs)) < case.pair.tolerance
        return
    state = dict(case.state)
    if "flux2" in case.pair.truth:  # Its converter knows only Black Forest Labs' spelling.
        state = {re.sub(r"_norm\.weight$", "_norm.scale", key): tensor for key, tensor in state.items()}
    if "cascade" in case.pair.truth:  # And this one only Stability's fused attention.
        state = with_fused_attention(state)
        save_file(state, case.folder / "fused.safetensors")
        load_model(fused := case.pair.build_diffusers(), case.folder / "fused.safetensors")
        assert_same(fused.state_dict(), case.theirs.state_dict())
    converter = getattr(diffusers.loaders.single_file_utils, case.pair.truth)
    assert_same(case.theirs.state_dict(), converter(checkpoint=state, config=case.theirs.config))


def with_fused_attention(state):
    for key in [key for key in state if ".attn.to_q." in key]:
        parts = [state.pop(key.replace("to_q", f"to_{part}")) for part in "qkv"]
        state[key.replace("to_q.", "in_proj_")] = torch.cat(parts)
    return state


def test_comfyuis_names_are_known_and_left_alone(case):
    checkpoint = read_checkpoint(case.path)
    model = find_original_model(checkpoint).model
    assert model.name == TABLE_OF.get(case.name, case.name) and native_names(checkpoint) is checkpoint
    mapping = diffusers.loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES
    assert case.pair.diffusers_class in mapping or not model.single_file


def test_a_diffusers_folder_converts_to_comfyuis_model(case, tmp_path):
    source, path = case.folder / "transformer", tmp_path / "back.safetensors"
    if case.name in (*ONE_WAY, "LTX-2"):
        with pytest.raises(CheckpointError, match="diffusers keeps"):
            convert(source, path, "fp8-tensor", for_stock=True)
        return
    convert(source, path, "same")
    expected = {
        key: tensor for key, tensor in case.ours.state_dict().items() if not re.search(case.pair.only_comfy, key)
    }
    actual = respelled(load_file(path))
    if "rope.inv_freq" in expected:
        torch.testing.assert_close(actual.pop("rope.inv_freq"), expected.pop("rope.inv_freq"))
    assert_same(actual, respelled(expected))
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata().get("config", "{}")).get("transformer") == case.pair.header
    assert convert(source, None, "fp8-tensor", for_stock=True, dry_run=True).stock_reads == "yes"


def test_an_int8_file_stays_packed_in_diffusers(case, tmp_path):
    result = convert(case.path, tmp_path / "int8.safetensors", "int8-convrot")
    model = case.pair.build_diffusers()
    assert not load_model(model, tmp_path / "int8.safetensors").warnings
    floats = case.theirs.state_dict()
    packed = {key: weight for key, weight in model.state_dict().items() if isinstance(weight, QuantizedTensor)}
    assert len(packed) >= len([name for name in result.layers if not re.search("connector|_mlp.gate_proj", name)]) > 0
    assert max(relative_error(weight.dequantize(), floats[key]) for key, weight in packed.items()) < 0.02
