"""Seeded damage to headers, markers, sidecars and indexes. Only CheckpointError may escape."""

import json
import os
import random
from functools import partial

import pytest
import torch

import quantloader
from quantloader.loaders.families.renaming import native_names
from quantloader.loaders.reading.reader import read_checkpoint
from quantloader.loaders.save import declaration_tensor
from support import dialect_writers as writers
from support import int8_writers
from support.reading import randn, values_of

ROUNDS = int(os.environ.get("QUANTLOADER_MUTATIONS", 60))
ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 16, 0.5, 2**70, float("inf"), "", "x", "\ud800", "../x", "a\0b", "a" * 300, "."),
    *([], [0], [0, 0], [1, 1], [-1, 2], [2**61, 2**61], [[]], ["a", "b"], {}, {"format": []}, {"layers": []}),
    *("nvfp4", "mxfp8", "float8_e5m2", "int8_tensorwise", "convrot_w4a4", "quantloader", "mixed_precision", "fp8"),
]
FIELDS = ["orig_shape", "group_size", "block", "layout", "version", "params", "convrot", "activations", "num_experts"]
SUFFIXES = [
    *("weight", "bias", "weight_scale", "weight_scale_2", "scale_weight", "weight_scale_inv", "input_scale", "scale"),
    *("weight_packed", "weight_global_scale", "alpha", "pre_quant_scale", "comfy_quant", "scaled_fp8", "_weight_qdata"),
]
SIZES = {"U8": 1, "I8": 1, "BOOL": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "F16": 2, "BF16": 2, "F32": 4, "I32": 4}


def _declared(format, weight=None, **fields):
    def write(matrix):
        stored, value = writers.fp8(matrix, tile=(1, 0), comfy_quant=declaration_tensor({"format": format, **fields}))
        return stored | {"weight": stored["weight"].view(weight or writers.E4M3)}, value

    return write


def ours_and_integers(state, folder):
    ours = _declared("quantloader", version=1, layout="fp8", block=[1, 0])
    return writers.write(state, folder, writers=(ours, _declared("int8_tensorwise", torch.int8)))


def int8_dialects(state, folder):
    kinds = (int8_writers.lightx2v_rotated, int8_writers.turbodiffusion, int8_writers.ctq_tiles, int8_writers.quanto)
    return writers.write(state, folder, writers=kinds)


def ai_toolkit_and_awq(state, folder):
    kinds = partial(int8_writers.ai_toolkit, rotation=16), partial(int8_writers.awq, group=32)
    header = int8_writers.ai_toolkit_header(**{key.removesuffix(".weight"): 16 for key in state})
    return writers.write(state, folder, header, writers=kinds)


def vllm_omni(state, folder):
    return writers.write(state, folder, writers=[int8_writers.vllm_omni], config=int8_writers.VLLM_OMNI_CONFIG)


SOURCES = writers.PRODUCERS | {
    source.__name__: source for source in (ours_and_integers, int8_dialects, ai_toolkit_and_awq, vllm_omni)
}


def mutated(value, rng):
    if isinstance(value, dict) and value and rng.random() < 0.9:
        if rng.random() < 0.2:
            return value | {rng.choice(FIELDS): rng.choice(ODD_VALUES)}
        key = rng.choice(list(value))
        rest = {other: item for other, item in value.items() if other != key}
        return rest if rng.random() < 0.2 else rest | {key: mutated(value[key], rng)}
    if isinstance(value, list) and value and rng.random() < 0.7:
        index = rng.randrange(len(value))
        return [*value[:index], mutated(value[index], rng), *value[index + 1 :]]
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(mutated(json.loads(value), rng))
    return rng.choice(ODD_VALUES)


def damaged(content, rng):
    length = int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
    metadata = header.pop("__metadata__", {})
    tensors = {key: [e["dtype"], e["shape"], data[slice(*e["data_offsets"])]] for key, e in header.items()}
    key, kind = rng.choice(list(tensors)), rng.randrange(9)
    markers = [key for key in tensors if key.endswith("comfy_quant")]
    if kind == 0:
        tensors[f"{key.rpartition('.')[0]}.{rng.choice(SUFFIXES)}"] = (
            tensors.pop(key) if rng.random() < 0.5 else tensors[key]
        )
    elif kind == 1:
        del tensors[key]
    elif kind in (2, 3):  # Another type or shape, in a file that is still valid.
        dtype, shape = tensors[key][:2]
        shapes = [[], [0], [0, 4], shape[::-1], [*shape, 1], [1, *shape], shape[:1], [n // 2 for n in shape]]
        dtype, shape = (rng.choice(list(SIZES)), shape) if kind == 2 else (dtype, rng.choice(shapes))
        size = SIZES[dtype] * torch.Size(shape).numel()
        tensors[key] = [dtype, shape, tensors[key][2].ljust(size, b"\1")[:size]]
    elif kind in (4, 5) and markers:
        key = rng.choice(markers)
        text = json.dumps(mutated(json.loads(tensors[key][2]), rng)).encode()
        tensors[key] = ["U8", [len(text)], text]
    elif kind in (4, 5, 6):
        metadata = mutated(metadata, rng)

    header, data = {"__metadata__": metadata}, b""
    for key, (dtype, shape, stored) in tensors.items():
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(stored)]}
        data += stored
    text = json.dumps(mutated(header, rng) if kind == 7 else header).encode()
    content = bytearray(len(text).to_bytes(8, "little") + text + data)
    if kind == 8:
        content[rng.randrange(8 + len(text))] = rng.randrange(256)
    return content


@pytest.mark.parametrize("producer", SOURCES)
def test_only_checkpoint_error_escapes(tmp_path, producer):
    shapes = [(128, 64), (140, 160), (128, 128), (8, 32)]
    path, _ = SOURCES[producer]({f"blocks.{i}.weight": randn(*shape) for i, shape in enumerate(shapes)}, tmp_path)
    originals = {file: file.read_bytes() for file in sorted(tmp_path.iterdir())}
    refused = 0
    for seed in range(ROUNDS):
        rng = random.Random(f"{producer} {seed}")
        file = rng.choice(list(originals))
        if file.suffix == ".json":
            file.write_text(json.dumps(mutated(json.loads(originals[file]), rng)))
        else:
            file.write_bytes(damaged(originals[file], rng))
        try:
            quantloader.inspect(path, device="cpu").text(layers=True).encode()
            values_of(native_names(read_checkpoint(path)))
        except quantloader.CheckpointError as error:
            refused += 1
            assert str(error).isprintable()
        file.write_bytes(originals[file])
    assert 0 < refused < ROUNDS
