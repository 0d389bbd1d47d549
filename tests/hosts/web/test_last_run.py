"""Which run a panel shows. Prompts are sent as the browser sends them, and the panel's endpoint is asked directly."""

import os
import uuid

import pytest
import torch

from support import models, reference
from support.reference import relative_error
from support.server import PromptFailed, Server, native_graph, node
from support.wrapper import add_pair, lora_select, our_loader, short_graph

MIXED, FLOAT = "web-mixed.safetensors", "web-float.safetensors"
SIDE_BRANCH = {"side branch": 20}


class Workflow:
    def __init__(self, server):
        self.server, self.id = server, str(uuid.uuid4())

    def run(self, graph):
        self.graph = graph
        return self.server.run(graph, self.id)

    def panel(self, id="loader", **changes):
        """For a node of the last graph that ran."""
        kind, inputs = self.graph[id]["class_type"], self.graph[id]["inputs"] | changes
        widgets = {name: value for name, value in inputs.items() if not isinstance(value, list)}
        body = {"node": kind, "inputs": widgets, "place": {"workflow": self.id, "ids": [id]}}
        return self.server.request("/quantloader/report", body)

    def loras(self, id="loader", **changes):
        """None for a preview."""
        panel = self.panel(id, **changes)
        return panel["report"]["loras"] if panel["loaded"] else None


def lora_on(source, name="web-lora.safetensors"):
    return node("LoraLoaderModelOnly", model=[source, 0], lora_name=name, strength_model=1.0)


def shown(id="sampler"):
    return {f"show {id}": node("PreviewAny", source=[id, 0])}


def sampling(file=MIXED, lora=None):
    graph = native_graph(node("QuantLoaderModel", unet_name=file), model="lora" if lora else "loader") | shown()
    return graph | ({"lora": lora_on("loader", lora)} if lora else {})


def test_each_loader_of_one_file_has_its_own_panel(stocked):
    graph = sampling(lora="web-lora.safetensors")
    graph["plain"] = graph["unwired"] = graph["loader"]
    # It refines the first sampler's latent, so both loaders lie upstream of it.
    links = {"model": ["plain", 0], "latent_image": ["sampler", 0]}
    graph["second"] = node("KSampler", **graph["sampler"]["inputs"] | links)
    workflow = Workflow(stocked)
    workflow.run(graph | shown("second"))
    assert [workflow.loras(id) for id in ("loader", "plain", "unwired")] == [SIDE_BRANCH, {}, None]
    assert workflow.loras(unet_name=FLOAT) is None

    other = Workflow(stocked)
    other.graph = graph
    assert other.loras() is None
    other.run(graph | shown("second"))  # All of it comes from the cache.
    assert [other.loras(id) for id in ("loader", "plain")] == [SIDE_BRANCH, {}]


def loras_when_switched_back_and_forth(server, lora):
    workflow, seen = Workflow(server), []
    for each in (None, lora, None, lora):
        workflow.run(sampling(lora=each))
        seen.append(workflow.loras())
    return seen


def test_a_panel_follows_prompts_that_come_back(stocked):
    assert loras_when_switched_back_and_forth(stocked, "web-lora.safetensors") == [{}, SIDE_BRANCH, {}, SIDE_BRANCH]


@pytest.mark.release
def test_a_result_from_the_lru_cache_brings_back_its_own_panel(tmp_path):
    with Server(tmp_path, arguments=["--cache-lru", "50"]) as server:
        quantized, twin = reference.quantize_state(models.wan())
        server.add_model(MIXED, quantized)
        lora = server.add_model("lora.safetensors", models.lora(twin), "loras")
        assert loras_when_switched_back_and_forth(server, lora) == [{}, SIDE_BRANCH, {}, SIDE_BRANCH]
        assert server.log.count("Requested to load") == 2  # The last two prompts ran nothing.


def test_a_lora_on_unquantized_layers_has_a_line(stocked):
    head = stocked.add_model("web-head.safetensors", models.lora(models.wan(), layers=["head.head"]), "loras")
    workflow = Workflow(stocked)
    workflow.run(sampling(FLOAT, "web-lora.safetensors"))
    assert workflow.loras() == {"patched directly": 20}
    workflow.run(sampling(MIXED, head))
    assert workflow.loras() == {"patched directly": 1}


@pytest.mark.parametrize(("file", "note"), [(MIXED, "side branch"), (FLOAT, "patched directly")])
def test_a_text_encoders_panel_shows_its_lora(stocked, file, note):
    name = "lora_te1_text_model_encoder_layers_3_mlp_fc1"
    tensors = {f"{name}.lora_down.weight": torch.ones(4, 64), f"{name}.lora_up.weight": torch.ones(128, 4)}
    lora = stocked.add_model("web-clip-lora.safetensors", tensors, "loras")
    stocked.run({"tiny": node("ProbeTinyEncoders")})
    links = {"model": ["model", 0], "clip": ["loader", 0]}
    graph = {
        "model": node("UNETLoader", unet_name=FLOAT, weight_dtype="default"),
        "loader": node("QuantLoaderTextEncoder", clip_name=file, type="stable_diffusion"),
        "lora": node("LoraLoader", **links, lora_name=lora, strength_model=0.0, strength_clip=1.0),
    }
    workflow = Workflow(stocked)
    for clip, expected in ((["lora", 1], {note: 1}), (["loader", 0], {})):
        workflow.run(graph | {"text": node("CLIPTextEncode", clip=clip, text="a cat")} | shown("text"))
        assert workflow.loras() == expected


def test_the_musubi_stand_in_has_a_panel(stocked):
    loader = node("QuantLoaderMusubiJit", unet_name=FLOAT, lora_name="web-lora.safetensors")
    workflow = Workflow(stocked)
    workflow.run(native_graph(loader) | shown())
    assert workflow.loras() == SIDE_BRANCH
    preview = workflow.panel(lora_name="none")
    assert not preview["loaded"] and preview["report"]["formats"]["fp8-block"] == 20


def test_the_musubi_stand_in_follows_a_replaced_lora(stocked):
    def put(seed):
        home, lora = stocked.base / "models/loras", models.lora(models.wan(), 0.1, seed=seed)
        os.replace(home / stocked.add_model("new.tmp", lora, "loras"), home / "web-followed.safetensors")

    graph = native_graph(node("QuantLoaderMusubiJit", unet_name=FLOAT, lora_name="web-followed.safetensors"))
    put(seed=1)
    first, _ = stocked.sample(graph)
    put(seed=2)
    assert relative_error(stocked.sample(graph)[0], first) > 1e-4


@pytest.mark.parametrize(
    ("kind", "widgets", "folder"),
    [
        ("QuantLoaderModel", {"unet_name": "web-followed.safetensors"}, "diffusion_models"),
        ("QuantLoaderCheckpoint", {"ckpt_name": "web-followed.safetensors"}, "checkpoints"),
        ("QuantLoaderMusubiJit", {"unet_name": "web-followed.safetensors", "lora_name": "none"}, "diffusion_models"),
    ],
)
def test_a_loader_and_its_panel_follow_a_replaced_file(stocked, kind, widgets, folder):
    def put(seed):
        state = {f"model.diffusion_model.{key}": tensor for key, tensor in models.wan(seed=seed).items()}
        home = stocked.base / "models" / folder
        os.replace(home / stocked.add_model("new.tmp", state, folder), home / "web-followed.safetensors")

    graph, workflow = native_graph(node(kind, **widgets)), Workflow(stocked)
    put(seed=1)
    workflow.run(graph | shown())
    first, _ = stocked.sample(graph)
    assert workflow.panel()["loaded"]
    put(seed=2)
    assert not workflow.panel()["loaded"]
    assert relative_error(stocked.sample(graph)[0], first) > 1e-3


def test_a_loader_follows_a_file_whose_name_comes_through_a_link(stocked):
    def put(seed):
        home = stocked.base / "models/diffusion_models"
        os.replace(home / stocked.add_model("new.tmp", models.wan(seed=seed)), home / "web-linked.safetensors")

    graph = native_graph(node("QuantLoaderModel", unet_name=["name", 0]))
    graph["name"] = node("ProbeSelector", name="web-linked.safetensors")
    put(seed=1)
    first, _ = stocked.sample(graph)
    put(seed=2)
    assert relative_error(stocked.sample(graph)[0], first) > 1e-3


def test_a_failed_load_shows_until_the_file_changes(stocked):
    # Its header is in order, so that only the load finds the fault.
    state = reference.quantize_state(models.wan(), [reference.comfy_fp8])[0]
    state["blocks.0.ffn.0.weight_scale"] = torch.tensor(float("nan"))
    name = stocked.add_model("web-damaged.safetensors", state)
    workflow = Workflow(stocked)
    workflow.graph = sampling(name)
    assert workflow.loras() is None
    with pytest.raises(PromptFailed):
        workflow.run(sampling(name))
    error = workflow.panel()["error"]
    assert "blocks.0.ffn.0" in error["cause"] and error["remedy"]
    assert stocked.base.name not in str(error)
    stocked.add_model(name, models.wan())
    assert workflow.loras() is None


def test_the_wrappers_panel_shows_loras_on_16_bit_and_on_unquantized_layers(wrapper_server):
    state = models.wan(**models.WRAPPER_WAN)
    quantized, twin = add_pair(wrapper_server, "web-pair", state)
    blocks = wrapper_server.add_model("web-blocks.safetensors", models.lora(state, layers=["blocks.0.ffn.0"]), "loras")
    text = wrapper_server.add_model("web-text.safetensors", models.lora(state, layers=["text_embedding.0"]), "loras")
    workflow = Workflow(wrapper_server)
    workflow.run(short_graph(our_loader(twin)) | shown())
    assert workflow.loras() == {}
    for file, lora, merge in ((twin, blocks, True), (twin, blocks, False), (quantized, text, False)):
        select = {"select": lora_select(lora, merge=merge)}
        workflow.run(short_graph(our_loader(file, lora=["select", 0]), nodes=select) | shown())
        assert sum(workflow.loras().values()) == 1, (file, merge)
