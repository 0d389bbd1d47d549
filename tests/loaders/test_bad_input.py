"""Each fault gives a CheckpointError that names the file, the layer if there is one, the cause and a remedy."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantloader
from quantloader import CheckpointError
from quantloader.loaders.files.header import MAX_JSON_BYTES, MAX_NESTING, MAX_TENSORS
from quantloader.loaders.reading.reader import read_checkpoint
from support import dialect_writers as writers
from support import models, reference
from support.dialect_writers import E4M3, PRODUCERS
from support.reading import randn, saved
from support.reference import comfy_quant

NAN, INF = float("nan"), float("inf")
QUANTIZED = [name for name in PRODUCERS if name != "plain"]
WEIGHT_SCALES = (
    *("weight_scale", "scale_weight", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "alpha"),
    *("_weight_scale", "_weight_per_tensor_scale"),
)


def refusal(path, match=None):
    with pytest.raises(CheckpointError, match=match) as caught:
        quantloader.load_state_dict(path)
    assert path.name in str(caught.value) and caught.value.cause.endswith(".") and caught.value.remedy.endswith(".")
    return caught.value


def with_header(text):
    return len(text).to_bytes(8, "little") + text


def entry(dtype="U8", shape=(1,), offsets=(0, 1)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def raw(data=b"\0", **header):
    return with_header(json.dumps(header).encode()) + data


NOT_MODELS = {
    "empty": (b"", "empty"),
    "three bytes": (b"\x10\0\0", "incomplete"),
    "half a header": (raw(a=entry())[:30], "incomplete"),
    "no data": (raw(b"", a=entry()), "incomplete"),
    "zeros": (bytes(4096), "not a safetensors"),
    "web page": (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
    "json error": (b'{"error":"Unauthorized"}', "web page"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
    "zip": (b"PK\x03\x04" + bytes(64), "pickle"),
    "pickle": (pickle.dumps({"a": 1}, 2), "pickle"),
    "broken json": (with_header(b'{"a": '), "not valid JSON"),
    "no tensors": (raw(b""), "no tensors"),
    "stray bytes": (raw(b"\0\0", a=entry()), "stray"),
    "overlap": (raw(a=entry(), b=entry()), "overlaps"),
    "wrong size": (raw(a=entry(shape=[2])), "does not match"),
    "negative size": (raw(a=entry(shape=[-1, -1])), "damaged"),
    "unknown type": (raw(a=entry("F3")), "F3"),
    "metadata": (raw(a=entry(), __metadata__={"a": 1}), "metadata"),
    "nested": (with_header(b'{"a":' * 200_000), "nested"),
    "long header": ((MAX_JSON_BYTES + 1).to_bytes(8, "little") + b'{"a":', "limit"),
}


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_a_file_that_is_no_checkpoint(tmp_path, kind):
    content, cause = NOT_MODELS[kind]
    (tmp_path / "download.safetensors").write_bytes(content)
    refusal(tmp_path / "download.safetensors", cause)


def test_a_missing_file_and_too_many_tensors(tmp_path):
    refusal(tmp_path / "many.safetensors", "no such file")
    header = {str(index): entry(shape=[0], offsets=[0, 0]) for index in range(MAX_TENSORS + 1)}
    (tmp_path / "many.safetensors").write_bytes(raw(b"", **header))
    refusal(tmp_path / "many.safetensors", "limit")


def test_a_file_that_is_cut_after_its_header_was_read(tmp_path):
    path = saved(tmp_path, a=reference.comfy_fp8(randn(8, 8))[0])
    checkpoint = read_checkpoint(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="cannot be read"):
        checkpoint.layers["a"].load()


def test_a_file_that_is_too_large_for_the_memory(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 28600000000 bytes.")

    monkeypatch.setattr("quantloader.loaders.files.model_files._read_tensor", refuse)
    refusal(saved(tmp_path, a={"weight": randn(8, 8)}), "too large.*page file")


@pytest.mark.parametrize("key", ["_quantization_metadata", "quantization_config"])
@pytest.mark.parametrize(
    "text", ["", "{", "[]", "null", "[" * 100_000, '{"a":' * (MAX_NESTING + 1) + "1" + "}" * (MAX_NESTING + 1)], ids=len
)
def test_broken_header_metadata(tmp_path, key, text):
    refusal(saved(tmp_path, {key: text}, a=writers.fp8(randn(8, 8))[0]), key)


def _text(content):
    return torch.tensor(list(content), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"comfy_quant": _text(b"{oops")}, "not valid JSON"),
        ({"comfy_quant": _text(b"")}, "not valid JSON"),
        ({"comfy_quant": _text(b"[" * 60_000)}, "nested"),
        ({"comfy_quant": _text(b"[]")}, "names no format"),
        ({"comfy_quant": torch.zeros(4)}, "not text"),
        ({"comfy_quant": comfy_quant(format="fp3\x1b[2J")}, r'"fp3\\x1b\[2J", is unknown.*Update'),
        ({"comfy_quant": comfy_quant(format="quantloader", version=2)}, "update the pack"),
        ({"comfy_quant": comfy_quant(format="quantloader", version=1, layout="fp8", block=[1, 0])}, "does not fit"),
        ({"comfy_quant": comfy_quant(format="int8_tensorwise")}, "is not int8_tensorwise"),
        ({"comfy_quant": comfy_quant(format="mxfp8")}, "mxfp8 does not use"),
        ({"comfy_quant": comfy_quant(format="nvfp4")}, "nvfp4"),
        ({"comfy_quant": comfy_quant(format="float8_e4m3fn", orig_shape=[8, 4])}, "declared shape"),
        ({"comfy_quant": comfy_quant(format="float8_e4m3fn", convrot=True)}, "rotated"),
        ({"weight_scale": torch.ones(16)}, "does not fit"),
        ({"weight_scale": torch.ones(1, 16)}, "does not fit"),
        ({"weight_scale": torch.ones(0)}, "does not fit"),
        ({"weight_scale": torch.ones((), dtype=torch.int32)}, "float type"),
        ({"scale_weight": torch.ones(())}, "scale_weight"),
        ({"weight_scale_3": torch.ones(())}, "weight_scale_3"),
        ({"act_scales": torch.ones(16)}, "act_scales"),
        ({"weight_zero_point": torch.ones(())}, "not zero"),
        ({"input_scale": torch.tensor(NAN)}, "NaN"),
        ({"input_scale": torch.ones(3)}, "one number"),
        ({"pre_quant_scale": torch.ones(8)}, "does not fit"),
        ({"pre_quant_scale": torch.full((16,), INF)}, "infinite"),
        ({"weight": randn(8, 16)}, "stale"),
    ],
)
def test_a_faulty_layer_is_named(tmp_path, change, cause):
    """KJNodes #682 and ComfyUI #12830 report a bare KeyError for these."""
    stored, _ = reference.comfy_fp8(randn(8, 16))
    assert refusal(saved(tmp_path, **{"blocks.7.q": stored | change}), cause).layer == "blocks.7.q"


def _poisoned(value):
    def poison(scale):
        scale = scale.clone()
        if scale.itemsize == 1:
            scale.view(torch.uint8).view(-1)[0] = 0x7F if scale.dtype == E4M3 else 0xFF
        else:
            scale.view(-1)[0] = value
        return scale

    return poison


FAULTS = {
    "missing": lambda _: None,
    "nan": _poisoned(NAN),
    "infinite": _poisoned(INF),
    "shape": lambda scale: torch.ones(7, 5).to(scale.dtype),
}


@pytest.mark.parametrize("producer", QUANTIZED)
def test_every_weight_scale_of_every_producer_is_checked(tmp_path, producer):
    state = {f"blocks.{index}.weight": randn(128, 256, seed=index) for index in range(4)}
    PRODUCERS[producer](state, tmp_path)
    tensors, metadata = {}, None
    for file in list(tmp_path.glob("*.safetensors*")):
        if file.suffix == ".safetensors":
            tensors |= {key: tensor.clone() for key, tensor in load_file(file).items()}
            length = int.from_bytes(file.read_bytes()[:8], "little")
            metadata = json.loads(file.read_bytes()[8 : 8 + length]).get("__metadata__")
        file.unlink()
    path = tmp_path / "model.safetensors"
    codes = [key for key in tensors if key.endswith((".weight", ".weight_packed", "_qdata"))]
    scales = [key for key in tensors if key.rpartition(".")[2] in WEIGHT_SCALES]
    assert scales and len(codes) == 4
    for key, fault in [*((key, fault) for key in scales for fault in FAULTS), *((key, "missing") for key in codes)]:
        changed = tensors | {key: FAULTS[fault](tensors[key])}
        save_file({key: tensor for key, tensor in changed.items() if tensor is not None}, path, metadata)
        assert refusal(path).layer == key.rpartition(".")[0], (key, fault)


def test_a_scale_of_something_other_than_a_weight_is_not_dropped(tmp_path):
    refusal(saved(tmp_path, attn={"in_proj": randn(8, 8).to(E4M3), "in_proj_scale": torch.ones(())}), "in_proj_scale")


@pytest.mark.parametrize("kind", ["outlier", "pruned", "convolution"])
def test_a_lost_scale_that_a_sample_misses(tmp_path, kind):
    weight = randn(512, 512)
    if kind == "outlier":
        weight[3, 3] = 500
    elif kind == "pruned":
        weight[200:300] = 0
    codes = reference.comfy_fp8(weight)[0]["weight"]
    lost = {"weight": codes.view(512, 32, 4, 4) if kind == "convolution" else codes}
    assert refusal(saved(tmp_path, a=reference.comfy_fp8(weight)[0], b=lost), "scale is missing").layer == "b"


def test_an_embedding_that_lost_its_scale_is_refused_and_a_large_one_reported(tmp_path):
    stored, _ = reference.comfy_fp8(randn(64, 64))
    refusal(saved(tmp_path, a=stored, embed_tokens={"weight": stored["weight"]}), "embed_tokens.*scale is missing")
    path = saved(tmp_path, a=stored, embed_tokens={"weight": (randn(64, 64) * 40).to(E4M3)})
    assert "embed_tokens" in read_checkpoint(path).warnings[0].message


def test_a_model_that_lost_all_its_scales_is_refused_and_a_lone_layer_reported(tmp_path):
    layers = {f"l{seed}": {"weight": reference.comfy_fp8(randn(64, 64, seed=seed))[0]["weight"]} for seed in range(5)}
    refusal(saved(tmp_path, **layers), "lost all its scales")
    halved = {name: {"weight": (each["weight"].float() / 2).to(torch.float8_e4m3fn)} for name, each in layers.items()}
    refusal(saved(tmp_path, **halved), "lost all its scales")  # As under scales that are powers of two.
    path = saved(tmp_path, a={"weight": reference.comfy_fp8(randn(64, 64))[0]["weight"]})
    assert "scales were lost" in read_checkpoint(path).warnings[0].remedy


BYTES = torch.zeros(8, 4, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("tensors", "kind"),
    [
        (models.lora(models.wan(text=8), alpha=2), "a LoRA.*Load LoRA"),
        ({"a.lora_A.default.weight": randn(2, 8), "a.lora_B.default.weight": randn(8, 2)}, "a LoRA"),
        ({"a.lora_up.weight": randn(8, 2), "a.lora_down.weight": randn(2, 8), "a.dora_scale": randn(8, 1)}, "a LoRA"),
        ({"a.qkv_lora1.up.weight": randn(8, 2), "a.qkv_lora1.down.weight": randn(2, 8)}, "a LoRA"),
        ({"lora_unet_a.lokr_w1": randn(2, 2), "lora_unet_a.lokr_w2": randn(4, 4)}, "a LoRA"),
        ({"a.qweight": BYTES.char(), "a.wscales": randn(8), "a.lora_up": randn(8, 2)}, "Nunchaku.*ComfyUI-nunchaku"),
        ({"a.weight": BYTES, "a.weight.quant_state.bitsandbytes__nf4": _text(b"{}")}, "bitsandbytes.*NF4"),
        ({"a.weight": BYTES.char(), "a.SCB": randn(8)}, "bitsandbytes"),
        ({"a.qweight": BYTES.int(), "a.qzeros": BYTES.int(), "a.scales": randn(8)}, "GPTQ"),
        ({"a.weight._data": BYTES, "a.weight._scale": randn(8)}, "quanto"),
        ({"a.weight_packed": BYTES.int(), "a.weight_scale": randn(8, 1)}, "integer"),
        ({"a._weight_qdata": BYTES.char(), "a._weight_scale": randn(8, 1)}, "torchao's integer"),
    ],
)
def test_a_file_for_another_loader_is_named(tmp_path, tensors, kind):
    save_file(tensors, tmp_path / "picked.safetensors")
    refusal(tmp_path / "picked.safetensors", kind)


def test_a_model_with_adapters_built_in_is_not_a_lora(tmp_path):
    state = models.wan(text=8)
    save_file(state | models.lora(state), tmp_path / "model.safetensors")
    assert read_checkpoint(tmp_path / "model.safetensors").producer == "unquantized"
