"""Every model that both ComfyUI and diffusers have, from one to the other and back."""

import json
import re
from types import SimpleNamespace

import comfy.ops
import comfy.sd
import pytest
import torch
from comfy.ldm.anima.model import LLMAdapter
from comfy_kitchen.tensor import QuantizedTensor
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quantloader import CheckpointError, load_model
from quantloader.convert import convert
from quantloader.loaders.families import FAMILIES
from quantloader.loaders.families.renaming import find_original_model, native_names
from quantloader.loaders.reading.reader import read_checkpoint
from support.model_pairs import PAIRS, noise
from support.reference import relative_error

diffusers = pytest.importorskip("diffusers")

QUICK = (
    *("Flux", "Chroma", "Ovis-Image", "HunyuanVideo", "SD3", "SD 1.5", "Z-Image", "Qwen-Image", "Krea 2", "LTX-2"),
    *("MiniMax H3", "Cosmos Predict 2", "Stable Audio 3"),
)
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
    scope="module", params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.release) for name in PAIRS]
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

    result = convert(source, path, "fp8-tensor", for_stock=True, search=False, overwrite=True)
    model = case.pair.build_comfy(comfy.ops.mixed_precision_ops({}, torch.float32), fill=False)
    model.load_state_dict(load_file(path), strict=False)
    for name in result.layers:  # With its scale, as stock ComfyUI's own layer holds it.
        weight = model.get_submodule(name).weight
        assert relative_error(weight.dequantize(), case.ours.get_submodule(name).weight) < 0.04


def test_an_int8_file_stays_packed_in_diffusers(case, tmp_path):
    result = convert(case.path, tmp_path / "int8.safetensors", "int8-convrot")
    model = case.pair.build_diffusers()
    assert not load_model(model, tmp_path / "int8.safetensors").warnings
    floats = case.theirs.state_dict()
    packed = {key: weight for key, weight in model.state_dict().items() if isinstance(weight, QuantizedTensor)}
    assert len(packed) >= len([name for name in result.layers if not re.search("connector|_mlp.gate_proj", name)]) > 0
    # A layer whose width cannot be rotated is FP8, at about 3%. A wrong row would be off by more than 100%.
    assert max(relative_error(weight.dequantize(), floats[key]) for key, weight in packed.items()) < 0.04


@torch.no_grad()
def test_diffusers_opens_a_file_for_it_by_itself(case, tmp_path):
    path, model_class = tmp_path / "for_diffusers.safetensors", type(case.theirs)
    result = convert(case.path, path, "fp8-channel", for_diffusers=True, search=False)
    ours = case.pair.build_diffusers()
    assert not load_model(ours, path).warnings
    if "diffusers" not in result.opens_in:
        assert diffusers.loaders.single_file_model._get_single_file_loadable_mapping_class(model_class) is None
        return
    config = diffusers.BFLQuantizationConfig(compute_dtype=torch.float32)
    theirs = model_class.from_single_file(
        str(path), config=str(case.folder / "transformer"), quantization_config=config
    )
    actual, expected = theirs.dequantize().state_dict(), ours.state_dict()
    assert sorted(actual) == sorted(expected)
    assert all(torch.allclose(actual[key], expected[key] + 0, rtol=1e-6, atol=0) for key in expected)


@pytest.mark.parametrize("name", ["Z-Image", "Flux"])
def test_stock_comfyui_fails_on_a_file_for_diffusers(name, tmp_path):
    """It knows these models by diffusers' names, and would drop their scales."""
    convert(make_case(name, tmp_path).path, path := tmp_path / "out.safetensors", "fp8-tensor", for_diffusers=True)
    with pytest.raises(KeyError, match="layers"):
        comfy.sd.load_diffusion_model(str(path))


@torch.no_grad()
def test_ltx2_gets_its_connectors_and_settings_from_the_pipeline(tmp_path):
    case = make_case("LTX-2", tmp_path)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 64, "num_layers": 1}
    settings = {f"video_connector_{name}": size for name, size in sizes.items()}
    settings |= {f"audio_connector_{name}": size for name, size in (sizes | {"attention_head_dim": 32}).items()}
    settings |= {"per_modality_projections": True, "video_hidden_dim": 256, "audio_hidden_dim": 128}
    connectors = diffusers.LTX2TextConnectors(caption_channels=8, text_proj_in_factor=1, rope_type="split", **settings)
    connectors.save_pretrained(tmp_path / "connectors")
    convert(tmp_path / "transformer", path := tmp_path / "back.safetensors", "same", for_stock=True)

    model = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float32}).model.diffusion_model
    assert sorted(model.state_dict()) == sorted(load_file(path))
    assert relative_error(*case.pair.truth(model, case.theirs)) < 1e-4
    text = noise(1, 1024, 256)
    expected = connectors.video_connector(text, torch.zeros(1, 1, 1, 1024))[0]
    assert relative_error(model.video_embeddings_connector(text)[0], expected) < 1e-4


def test_anima_gets_its_text_conditioner_from_the_pipeline(tmp_path):
    make_case("Cosmos Predict 2", tmp_path)
    sizes = {"source_dim": 64, "target_dim": 64, "model_dim": 64, "num_layers": 1}
    diffusers.AnimaTextConditioner(**sizes).save_pretrained(tmp_path / "text_conditioner")
    convert(tmp_path / "transformer", path := tmp_path / "back.safetensors", "same", for_stock=True)
    adapter = LLMAdapter(**sizes, operations=comfy.ops.disable_weight_init)
    state = load_file(path)
    adapter.load_state_dict({key.removeprefix("llm_adapter."): state[key] for key in state if "llm_adapter" in key})
    load_model(PAIRS["Cosmos Predict 2"].build_diffusers(), path)


@pytest.mark.parametrize("pipeline", ["LTXPipeline", "LTXConditionPipeline"])
def test_ltx_video_gets_the_positions_of_its_pipeline(tmp_path, pipeline):
    make_case("LTX-Video", tmp_path)
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
    metadata = native_names(read_checkpoint(tmp_path / "transformer")).metadata
    assert ('"causal_temporal_positioning": true' in metadata.get("config", "")) == ("Condition" in pipeline)
