"""Whole checkpoints as each producer writes them, made without the pack.

`PRODUCERS[name](state, folder, metadata=None)` quantizes the block layers of a float state dict, writes it into an
empty folder, and returns the file to pick and the float twin under the original names. A layer writer returns the
stored tensors by suffix and their float32 value, as those of `reference.py` do.
"""

import json
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from . import reference
from .diffusers_names import from_diffusers, to_diffusers
from .reference import block_layers, comfy_quant, quantize_state

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
INPUT_MAX = 7.0  # What calibration is taken to have seen.


def padded(matrix, rows, columns):
    """To multiples of these."""
    wide = F.pad(matrix.view(torch.uint8), (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))
    return wide.view(matrix.dtype)


def swizzled(grid):
    source = padded(grid, 128, 4).view(torch.uint8)
    r, c = torch.meshgrid(torch.arange(source.shape[0]), torch.arange(source.shape[1]), indexing="ij")
    offsets = 512 * (r // 128 * (source.shape[1] // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    flat = torch.empty(source.numel(), dtype=torch.uint8)
    flat[offsets.flatten()] = source.flatten()
    return flat.view(source.shape).view(grid.dtype)


def _spread(scale, tile, shape):
    return scale.float().repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[: shape[0], : shape[1]]


def _peaks(weight, tile):
    return F.max_pool2d(weight.abs()[None], tile, ceil_mode=True)[0]


def fp8(weight, key="weight_scale", tile=(0, 0), shape=None, dtype=torch.float32, codes=E4M3, **extra):
    """0 in `tile` is the whole axis. `shape` makes the stored scale's shape from the grid's."""
    tile = [min(size or length, length) for size, length in zip(tile, weight.shape, strict=True)]
    top = torch.finfo(codes).max
    scale = (_peaks(weight, tile) / top).to(dtype)
    spread = _spread(scale, tile, weight.shape)
    stored = (weight / spread).nan_to_num(0).clamp(-top, top).to(codes)
    scale = scale.reshape(shape(*scale.shape)) if shape else scale
    return {"weight": stored, key: scale, **{k: v.clone() for k, v in extra.items()}}, stored.float() * spread


def scalar(*_):
    return ()


def vector(rows, _):
    return (rows,)


def mxfp8(weight):
    """Codes, linear scale bytes and the value."""
    exponents = (_peaks(weight, (1, min(32, weight.shape[1]))) / 448).log2().ceil().clamp(-127, 127)
    spread = _spread(exponents.exp2(), (1, 32), weight.shape)
    codes = (weight / spread).to(E4M3)
    return codes, (exponents + 127).to(torch.uint8), codes.float() * spread


def nvfp4(weight, outer=None):
    """Codes with the even column in the low nibble, linear scales, the tensor-level scale and the value."""
    outer = weight.abs().max() / (448 * 6) if outer is None else outer
    wide = F.pad(weight, (0, -weight.shape[1] % 16))
    scales = (_peaks(wide, (1, 16)) / 6 / outer).clamp(max=448).to(E4M3)
    spread = _spread(scales, (1, 16), wide.shape) * outer
    index = torch.bucketize((wide.abs() / spread).nan_to_num(0), (E2M1[1:] + E2M1[:-1]) / 2)
    nibbles = (index + 8 * (wide < 0)).to(torch.uint8)
    value = (E2M1[index] * wide.sign() * spread)[:, : weight.shape[1]].contiguous()
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales, outer, value


def _static(top):
    return torch.tensor(INPUT_MAX / top)


def _with(writer, **changes):
    def write(weight):
        stored, value = writer(weight)
        return stored | {key: change(stored, weight) for key, change in changes.items()}, value

    return write


def _declared(writer, format, **fields):
    return _with(writer, comfy_quant=lambda *_: comfy_quant(format=format, **fields))


def ctq_blockwise(weight):
    tiles = not (weight.shape[0] % 64 or weight.shape[1] % 64)
    writer = partial(fp8, tile=(64, 64)) if tiles else partial(fp8, tile=(1, 0), shape=vector)
    return _declared(writer, "float8_e4m3fn_blockwise", group_size=64)(weight)


def ctq_block3d(weight):
    if weight.shape[1] % 32:
        return reference.comfy_fp8(weight)
    return _declared(partial(fp8, tile=(1, 32), shape=lambda r, c: (r, c, 1)), "float8_e4m3fn_block3d")(weight)


def ctq_nvfp4(weight):
    fields = {"group_size": 16, "orig_dtype": "torch.float32", "orig_shape": list(weight.shape)}
    return _declared(reference.comfy_nvfp4, "nvfp4", **fields)(weight)


def modelopt_mxfp8(weight):
    codes, scales, value = mxfp8(weight)
    return {"weight": codes, "weight_scale": scales}, value


def modelopt_nvfp4(weight, swizzle=False, padding=(1, 1)):
    codes, scales, outer, value = nvfp4(weight)
    codes, scales = padded(codes, *padding), padded(scales, *padding)
    stored = {"weight": codes, "weight_scale": swizzled(scales) if swizzle else scales, "weight_scale_2": outer}
    return stored | {"input_scale": _static(448 * 6)}, value


def modelopt_svdquant(weight, rank=8):
    """Its value is the whole weight: smoothing, codes and low-rank term. `SVDQUANT` writes a model with it."""
    smoothing = torch.rand(weight.shape[1], generator=torch.Generator().manual_seed(weight.shape[1])) + 0.5
    left, singular, right = torch.linalg.svd(weight / smoothing, full_matrices=False)
    down, up = right[:rank].contiguous(), (left[:, :rank] * singular[:rank]).contiguous()
    stored, rest = modelopt_nvfp4(weight / smoothing - up @ down)
    stored |= {"pre_quant_scale": smoothing, "svdquant_lora_a": down, "svdquant_lora_b": up}
    return stored, (rest + up @ down) * smoothing


def ct_nvfp4(weight):
    codes, scales, outer, value = nvfp4(weight)
    stored = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / outer[None]}
    return stored | {"input_global_scale": 1 / _static(448 * 6)[None]}, value


def lightx2v_nvfp4(weight, calibrated=False):
    codes, scales, outer, value = nvfp4(weight)
    stored = {"weight": codes, "weight_scale": swizzled(scales)}
    if calibrated:
        return stored | {"alpha": outer * _static(448 * 6), "input_global_scale": 1 / _static(448 * 6)}, value
    return stored | {"weight_global_scale": 1 / outer, "input_absmax": torch.tensor(INPUT_MAX)}, value


def torchao_fp8(weight, tile):
    stored, value = fp8(weight, "_weight_scale", tile)
    size = [size or length for size, length in zip(tile, weight.shape, strict=True)]
    entry = {"_type": "Float8Tensor", "_data": {"block_size": size}}
    return {"_weight_qdata": stored.pop("weight"), **stored, "entry": entry}, value


def torchao_grouped(weight, kind, swizzle):
    if kind == "NVFP4Tensor":
        codes, scales, outer, value = nvfp4(weight)
        stored = {"_weight_per_tensor_scale": outer, "_weight_act_per_tensor_scale": _static(448 * 6)}
    else:
        codes, scales, value = mxfp8(weight)
        scales, stored = scales.view(torch.float8_e8m0fnu), {}
    if swizzle:
        scales = swizzled(scales)
        scales = scales.view(len(scales) // 4, -1)
    entry = {"_type": kind, "_data": {"is_swizzled_scales": swizzle}}
    entry["_tensor_data_names"] = ["qdata", "scale", *(key.removeprefix("_weight_") for key in stored)]
    return {"_weight_qdata": codes, "_weight_scale": scales, **stored, "entry": entry}, value


def modelopt_config(algorithm):
    return {"quant_algo": algorithm, "producer": {"name": "modelopt", "version": "0.49.0"}, "quant_method": "modelopt"}


def ct_config(*weights):
    groups = {f"group_{index}": {"targets": ["Linear"], "weights": each} for index, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def save_shards(tensors, folder, count, header=None, name="model-{0:05}-of-{1:05}.safetensors"):
    """Deals the keys out in turn, so that scales land apart from their weights. Returns the last shard."""
    weight_map = {key: name.format(index % count + 1, count) for index, key in enumerate(sorted(tensors))}
    for shard in set(weight_map.values()):
        save_file({key: tensors[key] for key in tensors if weight_map[key] == shard}, folder / shard, header)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder / max(weight_map.values())


def write(state, folder, metadata=None, *, writers, diffusers=False, config=None, labels=None, marker=None, save=None):
    """`labels` moves the declarations into the header: "objects", "strings", or "modelopt" for its post-processing."""
    named = to_diffusers(state) if diffusers else state
    layers = block_layers(named)
    tensors, twin = quantize_state(named, writers, layers)
    header = dict(metadata or {})
    for key in [key for key in tensors if key.endswith(".entry")]:
        header[f"{key.removesuffix('.entry')}.weight"] = json.dumps(tensors.pop(key))
        header["tensor_names"] = "[]"
    if labels == "modelopt":
        table = {name: {"format": config["quant_algo"].lower()} for name in layers}
        header["quantization_config"] = json.dumps(config)
    elif labels:
        table = {name: json.loads(bytes(tensors.pop(f"{name}.comfy_quant").tolist())) for name in layers}
        table = {name: entry["format"] if labels == "strings" else entry for name, entry in table.items()}
    if labels:
        header["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": table})
    if marker is not None:
        tensors["scaled_fp8"] = marker
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    path = folder / "model.safetensors"
    if save:
        path = save(tensors, folder, header=header or None)
    else:
        save_file(tensors, path, header or None)
    return path, from_diffusers(twin, state) if diffusers else twin


def _producer(*writers, **options):
    return partial(write, writers=writers, **options)


_modelopt = partial(_producer, diffusers=True)
_bf16 = partial(fp8, dtype=torch.bfloat16)
_legacy = partial(fp8, key="scale_weight", shape=scalar)
_as_bytes = _with(reference.comfy_fp8, weight=lambda stored, _: stored["weight"].view(torch.uint8))

# Not among `PRODUCERS`, whose weights are whole by themselves.
SVDQUANT = _modelopt(modelopt_svdquant, config=modelopt_config("NVFP4_SVD"))
PRODUCERS = {
    "plain": _producer(reference.plain_fp8, lambda weight: ({"weight": weight.to(E5M2)}, weight.to(E5M2).float())),
    "legacy": _producer(
        partial(_legacy, scale_input=_static(448)), partial(_legacy, codes=E5M2), marker=torch.zeros(0, dtype=E4M3)
    ),
    "musubi": _producer(reference.musubi_block, reference.musubi_channel, partial(_legacy, dtype=torch.float16)),
    "comfyui": _producer(reference.comfy_nvfp4, reference.comfy_fp8, reference.comfy_mxfp8),
    "comfyui-header": _producer(reference.comfy_nvfp4, reference.comfy_mxfp8, _as_bytes, labels="objects"),
    "comfyui-strings": _producer(_as_bytes, reference.comfy_nvfp4, labels="strings"),
    "convert_to_quant": _producer(
        ctq_blockwise,
        ctq_nvfp4,
        ctq_block3d,
        _declared(partial(fp8, tile=(1, 0), shape=vector), "float8_e4m3fn_rowwise"),
    ),
    "modelopt-fp8": _modelopt(
        partial(fp8, shape=scalar, input_scale=_static(448)),
        partial(fp8, tile=(1, 0), shape=vector),
        partial(fp8, tile=(128, 128), shape=lambda rows, columns: (rows, 1, columns, 1)),
        config=modelopt_config("FP8"),
        labels="modelopt",
    ),
    "modelopt-mxfp8": _modelopt(modelopt_mxfp8, config=modelopt_config("MXFP8"), labels="modelopt"),
    "modelopt-nvfp4": _modelopt(modelopt_nvfp4, config=modelopt_config("NVFP4"), save=partial(save_shards, count=3)),
    "modelopt-swizzled": _modelopt(
        partial(modelopt_nvfp4, swizzle=True), config=modelopt_config("NVFP4"), labels="modelopt"
    ),
    "modelopt-padded": _modelopt(
        partial(modelopt_nvfp4, padding=(16, 16)), config=modelopt_config("NVFP4"), labels="modelopt"
    ),
    "modelopt-padded-swizzled": _modelopt(
        partial(modelopt_nvfp4, swizzle=True, padding=(16, 16)), config=modelopt_config("NVFP4"), labels="modelopt"
    ),
    "compressed-tensors": _producer(
        ct_nvfp4,
        partial(_bf16, tile=(48, 96)),
        partial(_bf16, tile=(1, 0)),
        partial(_bf16, shape=vector, input_scale=_static(448)[None]),
        config=ct_config({"num_bits": 4, "group_size": 16}, {"num_bits": 8, "block_structure": [48, 96]}),
    ),
    "deepseek": _producer(
        partial(fp8, key="weight_scale_inv", tile=(128, 128)),
        config={"quant_method": "fp8", "weight_block_size": [128, 128]},
        save=partial(save_shards, count=2),
    ),
    "lightx2v-fp8": _producer(
        partial(_bf16, tile=(1, 0)), save=partial(save_shards, count=3, name="block_{0}.safetensors")
    ),
    "lightx2v-nvfp4": _producer(lightx2v_nvfp4, partial(lightx2v_nvfp4, calibrated=True)),
    "torchao-fp8": _producer(
        *(partial(torchao_fp8, tile=tile) for tile in ((0, 0), (1, 0), (128, 128))), diffusers=True
    ),
    **{
        f"torchao-{name}": _producer(
            *(partial(torchao_grouped, kind=kind, swizzle=swizzle) for swizzle in (True, False)), diffusers=True
        )
        for name, kind in (("mxfp8", "MXTensor"), ("nvfp4", "NVFP4Tensor"))
    },
}
