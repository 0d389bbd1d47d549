"""GGUF files for tests. Their true values come from the `gguf` package's own decoder.

twin = write_gguf(tmp_path / "wan.gguf", state)  # `twin` is `state` with the values that the file holds.
"""

from itertools import cycle

import numpy as np
import pytest
import torch

from quantloader.ops.formats import GGUF_FORMATS
from quantloader.ops.gguf_encode import encode_blocks
from quantloader.ops.packed import PackedWeight
from quantloader.ops.scheme import Scheme

from .reference import block_layers

gguf = pytest.importorskip("gguf")

TYPES = tuple(GGUF_FORMATS)
GgmlType = gguf.GGMLQuantizationType


def true_values(qdata, type_name):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.quants.dequantize(qdata.numpy(), GgmlType[type_name]).astype(np.float32))


def packed(qdata, type_name):
    format = GGUF_FORMATS[type_name]
    return PackedWeight(Scheme(format.name, format.codes, format.value_shape(qdata.shape)), qdata, torch.ones((1, 1)))


def random_blocks(type_name, shape, seed=0):
    """Any bytes at all, but for blocks whose values would not be finite."""
    values, nbytes = gguf.GGML_QUANT_SIZES[GgmlType[type_name]]
    count, generator = shape[0] * shape[1] // values, torch.Generator().manual_seed(seed)
    blocks = torch.randint(0, 256, (2 * count + 8, nbytes), dtype=torch.uint8, generator=generator)
    return blocks[true_values(blocks, type_name).isfinite().all(1)][:count].view(shape[0], -1)


def quantized(weight, type_name):
    """A weight of floats as a `PackedWeight`, and the values that it holds."""
    qdata = encode_blocks(weight, GGUF_FORMATS[type_name].gguf)
    return packed(qdata, type_name), true_values(qdata, type_name)


def _add_quantized(writer, key, tensor, type_name):
    """As ComfyUI-GGUF's converter does, it reshapes a tensor whose rows are not whole blocks."""
    rows = tensor.float()
    if rows.shape[-1] % GGUF_FORMATS[type_name].gguf.values:
        writer.add_array(f"comfy.gguf.orig_shape.{key}", list(tensor.shape))
        rows = rows.reshape(-1, 256)
    weight, values = quantized(rows.reshape(-1, rows.shape[-1]), type_name)
    writer.add_tensor(key, weight.qdata.view(*rows.shape[:-1], -1).numpy(), raw_dtype=GgmlType[type_name])
    return values.view(tensor.shape)


def write_gguf(path, state, types=TYPES, *, keys=None, architecture="wan", metadata=None, prefix="", **options):
    """Writes `state`, and returns its float twin. `options` go to `gguf.GGUFWriter`.

    types: given in turn to the tensors in `keys`. One whose blocks do not fit a tensor's rows gives way to the next.
    keys: by default, the matrices of the model's blocks whose rows some type fits.
    """
    writer, twin, turns = gguf.GGUFWriter(path, architecture or "none", **options), dict(state), cycle(types)
    if architecture is None:
        del writer.kv_data[0]["general.architecture"]
    for name, value in (metadata or {}).items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))

    def fitting(tensor):
        return [each for each in types if tensor.shape[-1] % GGUF_FORMATS[each].gguf.values == 0]

    if keys is None:
        keys = [f"{name}.weight" for name in block_layers(state) if fitting(state[f"{name}.weight"])]
    for key, tensor in state.items():
        if key in keys:
            type_name = next(each for each in turns if each in (fitting(tensor) or types))
            twin[key] = _add_quantized(writer, prefix + key, tensor, type_name)
        elif tensor.dtype == torch.bfloat16:
            writer.add_tensor(prefix + key, tensor.contiguous().view(torch.uint8).numpy(), raw_dtype=GgmlType.BF16)
        else:
            writer.add_tensor(prefix + key, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return twin
