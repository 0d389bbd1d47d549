"""Every layer of a text encoder arrives: each encoder, set of names and format, against the float twin."""

from dataclasses import replace
from functools import partial

import comfy.ops
import comfy.sd
import pytest
import torch
from comfy import supported_models
from comfy.ldm.lightricks import embeddings_connector
from comfy.text_encoders import lt
from safetensors.torch import save_file

from quantloader import CheckpointError
from quantloader.hosts.comfyui.linear import packed_layers
from quantloader.hosts.comfyui.loading import load_checkpoint
from quantloader.hosts.comfyui.storage import quantized_modules
from quantloader.hosts.model_reports import current_report
from quantloader.loaders.options import Options
from support import dynamic_vram, models, narrow_encoders, reference
from support.encoder_table import ENCODERS, renamed, without
from support.narrow_encoders import assert_close, load_ours, lora_for, run, write_files
from support.native_product import KINDS_OF_FORMAT, write

pytestmark = pytest.mark.usefixtures("like_a_prompt")

OF_SPEED_ALONE = ("expanded to 16 or 32 bits", "writing text with matmul=exact")
IN_CI = {
    "CLIP-G, OpenCLIP's names": "int8-convrot",
    "T5 XXL, with its decoder": "w4a4",
    "Pile T5 XL": "fp8-tensor",
    "Gemma 3 4B with vision": "int8-convrot",
    "Gemma 4 E4B, without its idle layers": "int8",
    "GPT-OSS": "int8-convrot",
    "Qwen3 4B": "int8-convrot",
    "Qwen3 8B, transformers' names": "w4a8",
    "Qwen3-VL 8B, transformers' names": "int8-convrot",
    "Qwen3.5 9B": "int8-convrot",
    "MiniMax Music, merged and pruned": "int8-convrot",
    "HunyuanDiT's two": "int8-convrot",
    "LTX 2.3's two": "nvfp4",
}


def cases():
    """Each encoder in one format of each kind, which take turns."""
    for index, name in enumerate(ENCODERS):
        for formats in KINDS_OF_FORMAT:
            if IN_CI.get(name) in formats:
                yield pytest.param(name, IN_CI[name])
            else:
                yield pytest.param(name, formats[index % len(formats)], marks=pytest.mark.release)


@pytest.fixture
def narrow(monkeypatch):
    narrow_encoders.narrow_all(monkeypatch)


def with_lora(clip, lora):
    return comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]


def results_and_effects(clip, lora):
    plain, patched = run(clip), run(with_lora(clip, lora))
    return plain, {name: patched[name] - plain[name] for name in plain}


def assert_alike(ours, lora, truth, tolerance=1e-4):
    results, effects = results_and_effects(ours, lora)
    assert_close(results, truth[0], tolerance)
    assert_close(effects, truth[1], 10 * tolerance)


@pytest.mark.parametrize(("name", "format"), list(cases()))
def test_an_encoder(tmp_path, narrow, name, format):
    paths, twin, quantized = write_files(tmp_path, ENCODERS[name], format)
    ours, lora = load_ours(ENCODERS[name], paths), lora_for(twin)
    assert_alike(ours, lora, results_and_effects(twin, lora))
    assert packed_layers(ours.cond_stage_model).keys() == quantized
    report = current_report(ours.cond_stage_model)
    assert report.loras == {"side branch": len(quantized_modules(ours.cond_stage_model))}
    assert not [each for each in report.warnings if not any(words in each.message for words in OF_SPEED_ALONE)]


def check_in_a_checkpoint(folder, monkeypatch, encoder, state, format):
    """Beside a narrow Wan, which ComfyUI is told has this encoder."""
    target = narrow_encoders.clip_target(encoder)
    monkeypatch.setattr(supported_models.WAN21_T2V, "clip_target", lambda *_, **__: target)
    state = state | {f"model.diffusion_model.{key}": value for key, value in models.wan(text=64).items()}
    path, values, _ = write(folder / "checkpoint", state, format)
    with narrow_encoders.detected_as(encoder):
        _, ours, _ = load_checkpoint(str(path), Options(), ["clip"])
        _, twin, *_ = comfy.sd.load_state_dict_guess_config(values, output_vae=False, output_model=False)
    lora = lora_for(twin)
    assert_alike(ours, lora, results_and_effects(twin, lora))
    assert packed_layers(ours.cond_stage_model)


# A saved model has no such variants of names, and ComfyUI would fill the layers that a file lacks with stale memory.
@pytest.mark.release
@pytest.mark.parametrize("name", [name for name in ENCODERS if "," not in name and name != "Flux's two"])
def test_as_save_checkpoint_names_it(tmp_path, narrow, monkeypatch, name):
    with narrow_encoders.detected_as(encoder := ENCODERS[name]):
        saved = narrow_encoders.load_stock(encoder, narrow_encoders.files(encoder)).cond_stage_model.state_dict()
    state = {f"text_encoders.{key}": value for key, value in saved.items()}
    check_in_a_checkpoint(tmp_path, monkeypatch, encoder, state, "int8-convrot")


@pytest.mark.release
@pytest.mark.parametrize("format", [formats[0] for formats in KINDS_OF_FORMAT])
@pytest.mark.parametrize(
    ("model", "name", "prefix"),
    [
        ("SD15", "CLIP-L", "cond_stage_model.transformer."),
        ("SD20", "CLIP-H, OpenCLIP's names", "cond_stage_model.model."),
        ("SD20", "CLIP-H, OpenCLIP's names", "conditioner.embedders.0.model."),
        ("SDXLRefiner", "CLIP-G, OpenCLIP's names", "conditioner.embedders.0.model."),
    ],
)
def test_as_stable_diffusions_checkpoints_name_it(tmp_path, narrow, monkeypatch, model, name, prefix, format):
    rename = getattr(supported_models, model).process_clip_state_dict
    monkeypatch.setattr(supported_models.WAN21_T2V, "process_clip_state_dict", rename)
    (state,) = narrow_encoders.files(ENCODERS[name])
    state = {prefix + key: value for key, value in state.items()}
    check_in_a_checkpoint(tmp_path, monkeypatch, ENCODERS[name], state, format)


def test_the_table_has_each_kind_of_comfyui_0_33():
    """A newer ComfyUI numbers its new kinds after these."""
    covered = {kind for encoder in ENCODERS.values() for kind in encoder.kinds.split()} - {"-"}
    assert covered >= {each.name for each in comfy.sd.TEModel if each.value <= comfy.sd.TEModel.QWEN3VL_32B.value}


@pytest.mark.release
@pytest.mark.parametrize("name", ENCODERS)
def test_comfyui_knows_each_file_of_the_table_at_its_published_size(monkeypatch, name):
    """The other tests tell ComfyUI the kind, so this one shows that it accepts the names."""
    encoder = ENCODERS[name]
    states = narrow_encoders.named(encoder, narrow_encoders.empty_files(encoder))
    detect, detected = comfy.sd.detect_te_model, []
    monkeypatch.setattr(comfy.sd, "CLIP", lambda *_, **__: None)
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda state: detected.append(detect(state)) or detected[-1])
    for state in states:
        comfy.sd.load_text_encoder_state_dicts([state])
    assert " ".join(getattr(kind, "name", "-") for kind in detected) == encoder.kinds


@pytest.mark.parametrize("memory", ["offloaded", "dynamic"])
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("Flux's two", "int8-convrot"),
        *(
            pytest.param(name, format, marks=pytest.mark.release)
            for name in ("HunyuanDiT's two", "ACE-Step's two", "LTX 2's two", "Gemma 4 E2B", "Qwen3.5 9B")
            for format in ("int8-convrot", "nvfp4")
        ),
    ],
)
def test_with_little_vram(tmp_path, narrow, monkeypatch, little_vram, name, format, memory):
    paths, twin, _ = write_files(tmp_path, ENCODERS[name], format)
    lora = lora_for(twin)
    truth = results_and_effects(twin, lora)  # Offloaded, the twin would lose the LoRAs of its position tables.
    if memory == "dynamic":
        dynamic_vram.install(monkeypatch)
    else:
        little_vram(0.1)
    assert_alike(load_ours(ENCODERS[name], paths), lora, truth)


@pytest.mark.parametrize("name", ["Qwen3 4B", "Qwen3.5 9B"])
def test_written_text(tmp_path, narrow, name):
    paths, twin, _ = write_files(tmp_path, ENCODERS[name], "int8-convrot")
    tokens, lora = {twin.cond_stage_model.clip_name: narrow_encoders.WEIGHTED_TOKENS}, lora_for(twin)
    text, expected = (
        with_lora(each, lora).generate(tokens, max_length=6, temperature=0.05, repetition_penalty=10.0, seed=0)
        for each in (load_ours(ENCODERS[name], paths), twin)
    )
    assert text == expected
    assert len(set(expected)) > 1


@pytest.mark.release
@pytest.mark.parametrize("format", [formats[0] for formats in KINDS_OF_FORMAT])
def test_ltx_2_with_the_connectors_of_its_first_checkpoints(tmp_path, narrow, monkeypatch, format):
    """ComfyUI builds these late, as it loads the file, and only if it finds them 3840 wide."""

    class LooksWide(dict):
        def get(self, key, *default):
            return torch.empty(3840) if key.endswith("to_q.bias") and key in self else super().get(key, *default)

    load, build = lt.LTXAVTEModel.load_sd, partial(embeddings_connector.Embeddings1DConnector, num_attention_heads=2)
    monkeypatch.setattr(lt.LTXAVTEModel, "load_sd", lambda self, state: load(self, LooksWide(state)))
    monkeypatch.setattr(embeddings_connector, "Embeddings1DConnector", build)
    empty, encoder = build(operations=comfy.ops.manual_cast).state_dict(), ENCODERS["LTX 2's two"]
    prefixes = [f"model.diffusion_model.{kind}_embeddings_connector." for kind in ("video", "audio")]
    connectors = narrow_encoders.filled({prefix + key: empty[key] for prefix in prefixes for key in empty})
    encoder = replace(encoder, signs=encoder.signs | connectors)
    paths, twin, quantized = write_files(tmp_path, encoder, format)
    ours, lora = load_ours(encoder, paths), lora_for(twin)
    assert_alike(ours, lora, results_and_effects(twin, lora))
    assert packed_layers(ours.cond_stage_model).keys() == quantized
    assert any("connector" in key for key in quantized)


def test_gpt_oss_with_banks_of_nvfp4_experts(tmp_path, narrow):
    encoder = ENCODERS["GPT-OSS"]
    (values,) = narrow_encoders.files(encoder)
    stored = dict(values)
    for key in [key for key, each in values.items() if each.dim() == 3]:
        experts, decoded = zip(*map(reference.comfy_nvfp4, values[key]), strict=True)
        values[key], name = torch.stack(decoded), key.removesuffix("weight")
        stored |= {name + suffix: torch.stack([each[suffix] for each in experts]) for suffix in experts[0]}
        stored[f"{name}comfy_quant"] = reference.comfy_quant(format="nvfp4", num_experts=len(experts))
    save_file(stored, tmp_path / "banks.safetensors")
    with narrow_encoders.detected_as(encoder):
        twin = narrow_encoders.load_stock(encoder, [values])
    assert_close(run(load_ours(encoder, [tmp_path / "banks.safetensors"])), run(twin), 1e-4)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("Qwen3 8B, transformers' names", "lm_head"),
        ("Qwen3.5 9B", "lm_head"),
        ("Gemma 4 E2B", "audio_"),
        ("Gemma 4 12B", "multi_modal_projector"),
    ],
)
def test_a_part_that_the_file_lacks_stops_only_a_run_that_needs_it(tmp_path, narrow, name, part):
    encoder = replace(ENCODERS[name], names=lambda state: without(part)(ENCODERS[name].names(state)))
    paths, twin, _ = write_files(tmp_path, encoder, "int8")
    ours = load_ours(encoder, paths)
    assert_close(run(ours, prompt_only=True), run(twin, prompt_only=True), 1e-4)
    with pytest.raises(CheckpointError, match=rf"layer .*{part}.*: The model runs this layer"):
        run(ours)


@pytest.mark.parametrize("name", ["T5 XXL", "Qwen3 4B"])
def test_a_file_without_its_table_of_tokens_is_refused(tmp_path, narrow, name):
    encoder = replace(ENCODERS[name], names=without("^shared|embed_tokens"))
    with pytest.raises(CheckpointError, match=r"not found: .*(embed_tokens|shared)"):
        load_ours(encoder, write_files(tmp_path, encoder, "int8")[0])


def test_a_t5_that_has_its_table_only_under_the_tied_name(tmp_path, narrow):
    encoder = ENCODERS["T5 XXL"]
    _, twin, _ = write_files(tmp_path, encoder, "int8")
    (state,) = narrow_encoders.files(replace(encoder, names=renamed({"shared.": "encoder.embed_tokens."})))
    assert_close(run(load_ours(encoder, [write(tmp_path / "tied", state, "int8")[0]])), run(twin), 1e-4)


def test_a_checkpoint_that_lacks_blocks_of_its_encoder_is_refused(tmp_path, narrow, monkeypatch):
    (state,) = narrow_encoders.files(encoder := replace(ENCODERS["CLIP-L"], names=without(r"layers\.[12]\.")))
    state = renamed({"": "text_encoders.clip_l.transformer."})(state)
    with pytest.raises(CheckpointError, match=r"only a part of a model.*not found: .*layers\.1\."):
        check_in_a_checkpoint(tmp_path, monkeypatch, encoder, state, "int8")


def test_names_that_comfyui_reads_only_for_another_type_are_refused(tmp_path, narrow):
    """For Flux 2 it does not rename them, and its own loader encodes with an empty model."""
    encoder = ENCODERS["Qwen3-VL 4B, transformers' names"]
    paths, _, _ = write_files(tmp_path, encoder, "int8")
    with pytest.raises(CheckpointError, match="does not recognise it as a flux2 text encoder"):
        load_ours(replace(encoder, family="flux2"), paths)
