"""GGUF files: their traps, the ways in, and each refusal."""

import json
import struct
import sys

import numpy as np
import pytest
import torch

import quantloader
from quantloader import CheckpointError
from quantloader.convert import compare, convert
from quantloader.loaders.files.gguf_header import MAX_GGUF_TENSORS, MAX_GGUF_VALUES
from quantloader.loaders.open import open_checkpoint
from quantloader.loaders.options import Options
from quantloader.ops.tensor.layout import is_packed
from support.gguf_files import TYPES, GgmlType, gguf, random_blocks, true_values, write_gguf
from support.reference import relative_error


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 20


def transformer(blocks=7):
    state = {"patch_embedding.weight": noise(8, 4, 1, 2, 2), "patch_embedding.bias": noise(8).half()}
    for block in range(blocks):
        state[f"blocks.{block}.norm.weight"] = noise(255).bfloat16()
        state |= {f"blocks.{block}.{name}.weight": noise(256 + block, 256) for name in ("attn.q", "ffn.0")}
    return state


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    return path, write_gguf(path, transformer())


def assert_holds(path, twin):
    state = quantloader.load_state_dict(path, torch.float32)
    assert state.keys() == twin.keys()
    for key, value in twin.items():
        assert state[key].dtype == value.dtype
        assert torch.equal(state[key].dequantize() if is_packed(state[key]) else state[key], value), key
    return state


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_every_type_in_one_file(model):
    path, twin = model
    assert sum(map(is_packed, assert_holds(path, twin).values())) == len(TYPES)
    report = quantloader.inspect(path)
    assert report.producer == "GGUF"
    assert {layer.format for layer in report.layers} == {f"gguf-{name}" for name in TYPES} | {"unquantized"}
    assert not report.warnings


def test_a_file_of_the_packages_own_quantizer(tmp_path):
    writer, twin = gguf.GGUFWriter(tmp_path / "model.gguf", "flux"), {}
    for name in ("Q8_0", "Q5_1", "Q4_0", "MXFP4"):
        data = gguf.quants.quantize(noise(24, 96).numpy(), GgmlType[name])
        writer.add_tensor(f"{name}.weight", data, raw_dtype=GgmlType[name])
        twin[f"{name}.weight"] = true_values(torch.from_numpy(data), name)
    finish(writer)
    assert_holds(tmp_path / "model.gguf", twin)


@pytest.mark.parametrize("architecture", [None, "pig", "llama"])
def test_the_label_and_the_name_count_for_nothing(tmp_path, architecture):
    prefix, path = "model.diffusion_model.", tmp_path / "model.safetensors"
    twin = write_gguf(path, transformer(2), architecture=architecture, prefix=prefix)
    assert_holds(path, {prefix + key: value for key, value in twin.items()})


def test_a_folder_with_one_gguf(model):
    assert_holds(model[0].parent, model[1])


@pytest.mark.parametrize(("type_name", "packed"), [("Q8_0", {"wide", "narrow"}), ("Q4_K", {"wide"})])
def test_reshaped_and_other_tensors(tmp_path, type_name, packed):
    state = {"wide.weight": noise(8, 256), "narrow.weight": noise(16, 320), "conv.weight": noise(32, 64, 3, 3)}
    state |= {"wide.bias": noise(256), "scale_shift_table": noise(1, 6, 256)}
    twin = write_gguf(tmp_path / "model.gguf", state, [type_name], keys=list(state))
    loaded = assert_holds(tmp_path / "model.gguf", twin)
    assert {key.removesuffix(".weight") for key in loaded if is_packed(loaded[key])} == packed
    (warning,) = quantloader.inspect(tmp_path / "model.gguf").warnings
    assert "decoded on loading" in warning.message


def test_shapes_that_ggml_has_changed(tmp_path):
    state = {"patch_embedding.weight": noise(8, 4, 1, 2, 2), "patch_embedding.bias": noise(8)}
    state |= {"x_pad_token": noise(1, 64), "blocks.0.modulation": noise(1, 6, 64), "label_emb.0.0.weight": noise(4, 4)}
    state |= {"middle_block.1.proj_in.weight": noise(8, 8), "pos_embed": noise(1, 16, 64)}
    stored = state | {key: state[key][0] for key in ("x_pad_token", "blocks.0.modulation", "pos_embed")}
    stored["patch_embedding.weight"] = state["patch_embedding.weight"].flatten(0, 1)
    stored["middle_block.1.proj_in.weight"] = state["middle_block.1.proj_in.weight"][:, :, None, None]
    write_gguf(tmp_path / "model.gguf", stored, keys=[], architecture=None)
    assert_holds(tmp_path / "model.gguf", state)


def test_simple_metadata_arrives_as_text(tmp_path):
    config = json.dumps({"transformer": {"num_layers": 2}})
    metadata = {"config": config, "depth": 2, "causal": True, "tags": ["a"], "_quantization_metadata": "{}"}
    write_gguf(tmp_path / "model.gguf", transformer(1), metadata=metadata)
    assert open_checkpoint(tmp_path / "model.gguf", Options()).metadata == {
        "config": config,
        "depth": "2",
        "causal": "true",
    }


def test_true_zeros_and_wide_alignment_are_no_damage(tmp_path):
    state = transformer(3)
    state["blocks.1.attn.q.weight"].zero_()
    state["blocks.2.attn.q.weight"][100:].zero_()
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "wan")
    writer.add_custom_alignment(4096)
    for key, value in state.items():
        kind = GgmlType.Q8_0 if value.dim() == 2 else GgmlType.F32
        writer.add_tensor(key, gguf.quants.quantize(value.float().numpy(), kind), raw_dtype=kind)
    finish(writer)
    assert not quantloader.inspect(tmp_path / "model.gguf").warnings


@pytest.mark.parametrize("format", ["same", "bf16", "fp8-tensor", "int8-convrot"])
def test_it_is_a_source_for_convert_and_compare(model, tmp_path, format):
    (path, twin), output = model, tmp_path / "converted.safetensors"
    convert(path, output, format, device="cpu")
    state = quantloader.load_state_dict(output, torch.float32)
    assert state.keys() == twin.keys()
    errors = [relative_error(state[key].dequantize(), value) for key, value in twin.items()]
    assert max(errors) <= {"same": 0, "bf16": 0.003}.get(format, 0.04)
    formats = {layer.format for layer in quantloader.inspect(output).layers}
    assert any(name.startswith("gguf") for name in formats) == (format == "same")
    assert len(compare(path, output).layers) >= len(TYPES)


def test_convert_writes_no_gguf(model, tmp_path):
    with pytest.raises(ValueError, match="safetensors"):
        convert(model[0], tmp_path / "out.gguf", "same")
    assert not list(tmp_path.iterdir())


def refusal(path):
    with pytest.raises(CheckpointError) as raised:
        quantloader.inspect(path)
    assert path.name in str(raised.value)
    return f"{raised.value.layer} {raised.value.cause} {raised.value.remedy}"


def refusal_of(content, folder):
    (folder / "bad.gguf").write_bytes(content)
    return refusal(folder / "bad.gguf")


def test_a_download_that_was_cut_short(model, tmp_path):
    content = model[0].read_bytes()
    for length in (4, 23, 24, 40, 700, len(content) // 2, len(content) - 40):
        assert "download is incomplete" in refusal_of(content[:length], tmp_path)


def test_a_download_with_zeros_in_it(model, tmp_path):
    content = model[0].read_bytes()
    edges = [tensor.data_offset for tensor in gguf.GGUFReader(model[0]).tensors]
    tails = [4, 24, 60, 300, *edges[:-4], *range(8192, len(content) - 8192, 40960)]
    for start, stop in [*((start, len(content)) for start in tails), (65536, 131072), (262144, 270336)]:
        damaged = content[:start] + bytes(stop - start) + content[stop:]
        assert "download" in refusal_of(damaged, tmp_path).lower(), start


def test_any_byte_of_the_header_may_be_wrong(tmp_path):
    path, state = tmp_path / "model.gguf", {"a.weight": noise(2, 256), "b.weight": noise(8, 32)}
    write_gguf(path, state, ["Q4_K"], keys=list(state), metadata={"config": "{}"})
    content, refused = path.read_bytes(), 0
    for place in range(gguf.GGUFReader(path).data_offset):
        for byte in (9, 0xFF):
            (tmp_path / "bad.gguf").write_bytes(content[:place] + bytes([byte]) + content[place + 1 :])
            try:
                quantloader.load_state_dict(tmp_path / "bad.gguf")
            except CheckpointError:
                refused += 1
    assert refused > 200


def one_tensor(folder, data, kind=None, key="blocks.0.q.weight", metadata=None, **options):
    writer = gguf.GGUFWriter(folder / "bad.gguf", "wan", **options)
    for name, value in (metadata or {}).items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    if data is not None:
        writer.add_tensor(key, data, raw_dtype=kind)
    finish(writer)
    return folder / "bad.gguf"


FLOATS = np.ones((4, 32), np.float32)
TOKENS = {"tokenizer.ggml.tokens": ["a", "b"]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"data": np.ones((2, 66), np.uint8), "kind": GgmlType.IQ2_XXS}, ["blocks.0.q", "IQ2_XXS", "Q4_K_M"]),
        ({"data": FLOATS.astype(np.int8)}, ["I8", "Q4_K_M"]),
        ({"data": FLOATS.astype(np.int8), "metadata": {"comfy.gguf.quant.q.weight": "{}"}}, ["Q8_CR", "Q4_K_M"]),
        ({"data": FLOATS, "endianess": gguf.GGUFEndian.BIG}, ["big-endian", "little-endian"]),
        ({"data": FLOATS, "metadata": TOKENS}, ["language model", "CLIPLoader (GGUF)"]),
        ({"data": FLOATS, "key": "enc.blk.0.attn_q.weight"}, ["text encoder", "CLIPLoader (GGUF)"]),
        ({"data": FLOATS, "key": "encoder.block.0.layer.0.SelfAttention.q.weight"}, ["CLIPLoader (GGUF)"]),
        ({"data": None, "metadata": TOKENS}, ["vocabulary", "diffusion model"]),
        ({"data": None}, ["no tensors"]),
        ({"data": FLOATS, "key": "blocks.0.q.lora_up.weight"}, ["LoRA"]),
        ({"data": FLOATS, "metadata": {"split.count": 2}}, ["split", "one file"]),
        ({"data": FLOATS, "metadata": {"comfy.gguf.orig_shape.blocks.0.q.weight": [5, 32]}}, ["declared shape"]),
        ({"data": FLOATS, "metadata": {"comfy.gguf.orig_shape.blocks.0.q.weight": "4x32"}}, ["damaged"]),
    ],
)
def test_other_kinds_of_gguf(tmp_path, arguments, words):
    message = refusal(one_tensor(tmp_path, **arguments))
    assert all(word in message for word in words), message


def test_a_type_that_the_package_lacks(tmp_path):
    content = one_tensor(tmp_path, random_blocks("Q8_0", (4, 32)).numpy(), GgmlType.Q8_0).read_bytes()
    content = content.replace(struct.pack("<QQI", 32, 4, 8), struct.pack("<QQI", 32, 4, 777))
    assert "blocks.0.q.weight Its GGUF type, number 777" in refusal_of(content, tmp_path)


def test_a_scale_outside_the_blocks_is_not_dropped(tmp_path):
    state = {"q.weight": noise(4, 64), "q.scale": noise(1)}
    write_gguf(tmp_path / "bad.gguf", state, ["NVFP4"], keys=["q.weight"])
    assert "outside its GGUF blocks" in refusal(tmp_path / "bad.gguf")


def test_missing_blocks(tmp_path):
    write_gguf(tmp_path / "bad.gguf", {key: value for key, value in transformer(4).items() if "s.0." not in key})
    with pytest.raises(CheckpointError, match=r"lacks blocks\.0"):
        open_checkpoint(tmp_path / "bad.gguf", Options())


def header(tensors, fields, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, fields) + rest


def test_headers_past_the_limits(tmp_path):
    key = struct.pack("<Q", 1) + b"k"
    for content, words in (
        (header(MAX_GGUF_TENSORS + 1, 0), "20,000 tensors"),
        (header(1, 1 << 60), "100,000 values"),
        (header(1, 1, key + struct.pack("<IIQ", 9, 0, 1 << 60) + bytes(2 * MAX_GGUF_VALUES)), "100,000 values"),
        (header(1, 1, struct.pack("<Q", 1 << 40)), "32 MiB"),
        (header(1, 1, key + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000), "damaged"),
        (header(1, 0, version=4), "version 4"),
    ):
        assert words in refusal_of(content, tmp_path)


def test_with_an_old_package_or_none(model, monkeypatch):
    monkeypatch.delattr(gguf.ReaderField, "contents")
    assert "pip install --upgrade gguf" in refusal(model[0])
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install --upgrade gguf" in refusal(model[0])
