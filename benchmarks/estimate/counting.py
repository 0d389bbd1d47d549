"""The bytes and FLOPs of a recorded call. Each tensor that a kernel is given crosses the memory bus once."""

import inspect
import math
from functools import cache
from typing import Any, NamedTuple

import torch

from support.fake_tensors import Call, tensors_in


class Launch(NamedTuple):
    name: str
    nbytes: int
    flops: int = 0
    unit: str = ""  # Which of a GPU's rates the FLOPs run at.
    reread_bytes: int = 0  # Read a second time, from the L2 cache if the rows in flight fit there.
    bytes_a_warp: int = 0  # Its share of those rows.


Work = tuple[int, str]  # FLOPs, and their unit.

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_SELF_IS_NOT_READ = {
    *("copy_", "fill_", "zero_"),
    *("new_full", "new_ones", "new_zeros", "full_like", "ones_like", "zeros_like"),
}
_LOOK_UPS = {"index_select": "self", "embedding": "weight", "gather": "self"}  # With the argument that is the table.
_PRODUCT_WORDS = ("mm", "gemm", "gemv", "linear", "cutlass", "attention", "convolution")


def tensor_bytes(tensor: torch.Tensor) -> int:
    """An axis that is only broadcast is read once."""
    lengths = (
        length if stride else min(length, 1) for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return math.prod(lengths) * tensor.element_size()


def _distinct_bytes(values: object) -> int:
    return sum(map(tensor_bytes, {id(tensor): tensor for tensor in tensors_in(values)}.values()))


def _refuse_unknown_product(call: Call) -> Work:
    if any(word in call.name.split("_") or call.name.rstrip("_").endswith(word) for word in _PRODUCT_WORDS):
        raise NotImplementedError(f"{call.library}'s {call.name} multiplies matrices: add its FLOPs to {__file__}")
    return 0, ""


def _product(left: torch.Tensor, right: torch.Tensor) -> int:
    return 2 * left.numel() * right.shape[-1]


def _scaled_product(call: Call) -> Work:
    left, right = call.arguments["self"], call.arguments["mat2"]
    if left.dtype == torch.float4_e2m1fn_x2:
        return 2 * _product(left, right), "nvfp4"
    scale = next(tensors_in([call.arguments["scale_a"]]))
    if scale.dtype == torch.float8_e8m0fnu:
        return _product(left, right), "mxfp8"
    varies_along_k = scale.numel() > len(left)
    return _product(left, right), "fp8-tiles" if varies_along_k else "fp8"


def _torch_work(call: Call) -> Work:
    arguments = call.arguments
    if call.name in ("mm", "bmm", "addmm", "addmm_"):
        left = arguments.get("mat1", arguments["self"])
        return _product(left, arguments["mat2"]), "fp32" if left.dtype == torch.float32 else "16-bit"
    if call.name == "_int_mm":
        return _product(arguments["self"], arguments["mat2"]), "int8"
    if call.name in ("_scaled_mm", "_scaled_mm_v2"):
        return _scaled_product(call)
    if call.name == "scaled_dot_product_attention":
        return 4 * arguments["query"].numel() * arguments["key"].shape[-2], "attention"
    return _refuse_unknown_product(call)


def _torch_bytes(call: Call) -> int:
    written = _distinct_bytes([call.result])
    read = {name: value for name, value in call.arguments.items() if name != "out"}
    if call.name in _SELF_IS_NOT_READ:
        del read["self"]
    table = tensor_bytes(read.pop(_LOOK_UPS[call.name])) if call.name in _LOOK_UPS else 0
    return written + min(table, written) + _distinct_bytes(read.values())


def _kitchen_launches(call: Call) -> list[Launch]:
    name, arguments = f"kitchen {call.name}", list(call.arguments.values())
    if call.name == "cublas_gemm_blockwise_fp4":
        weight, _, x, _, _, _, _, _workspace, *_ = arguments
        del arguments[7]
        return [Launch(name, _distinct_bytes(arguments), 4 * x.numel() * len(weight), "nvfp4")]
    if call.name in ("cutlass_int8_dequant", "int8_gemv_dequant"):
        x, weight, *_ = arguments
        return [Launch(name, _distinct_bytes(arguments), 2 * x.numel() * len(weight), "int8")]
    if call.name == "int8_linear_m1":  # Two kernels behind one function.
        x, codes, scale, weight, *_ = arguments
        quantize = Launch(name, _distinct_bytes([x, codes, scale]))
        return [quantize, Launch(name, _distinct_bytes(arguments[1:]), 2 * weight.numel(), "int8")]
    if call.name == "quantize_int8_convrot_staged":  # Likewise: the second reads what the first wrote.
        return [Launch(name, _distinct_bytes(arguments[:3])), Launch(name, _distinct_bytes(arguments[1:]))]
    return [Launch(name, _distinct_bytes(arguments), *_refuse_unknown_product(call))]


@cache
def _has_dot(kernel: object) -> bool:
    return "dot(" in inspect.getsource(kernel)


def _reading_twice(launch: Launch, matrix: torch.Tensor, arguments: dict[str, Any]) -> Launch:
    nbytes = tensor_bytes(matrix)
    a_warp = nbytes // len(matrix) * arguments["ROWS"] // arguments["num_warps"]
    return launch._replace(reread_bytes=nbytes, bytes_a_warp=a_warp)


def _triton_quantizer(name: str, arguments: dict[str, Any]) -> Launch:
    """One kernel with several jobs. A LoRA's columns are worked out in each launch that reads the input."""
    from quantloader.ops.kernels import triton_activations as sources

    source, x = arguments["SOURCE"], arguments["x"]
    if source == sources.CORRECT.value:  # Returns at once, unless the file's input_scale has proved wrong.
        return Launch(f"{name}, guard", 0)
    flops = 2 * x.numel() * arguments["RANK"]
    work = flops, "triton-16-bit" if flops else ""
    if source == sources.MEASURE.value:
        return Launch(f"{name}, peak only", _distinct_bytes([x, arguments["down"]]), *work)
    launch = Launch(name, _distinct_bytes(arguments.values()), *work)
    return _reading_twice(launch, x, arguments) if source == sources.TOKEN.value else launch


def _triton_launch(call: Call) -> Launch:
    name, arguments = f"triton {call.name}", call.arguments
    nbytes = _distinct_bytes(arguments.values())
    if call.name == "gemm":
        flops = 2 * arguments["tokens"] * arguments["outputs"] * arguments["inputs"]
        return Launch(name, nbytes, flops, "triton-fp8")
    if call.name == "quantize":
        return _triton_quantizer(name, arguments)
    if call.name == "expand":
        return _reading_twice(Launch(name, nbytes), arguments["qdata"], arguments)
    if call.name in ("to_int8", "add_to_int8"):
        flops = 2 * arguments["outputs"] * arguments["inputs"] * arguments["rank"]
        if arguments.get("MEASURE"):
            nbytes -= tensor_bytes(arguments["result"])
        return Launch(name, nbytes, flops, "triton-16-bit" if flops else "")
    if _has_dot(call.kernel):
        raise NotImplementedError(f"Triton's {call.name} multiplies matrices: add its FLOPs to {__file__}")
    return Launch(name, nbytes)


def count(calls: list[Call]) -> list[Launch]:
    launches = []
    for call in calls:
        if call.library == "kitchen":
            launches += _kitchen_launches(call)
        elif call.library == "triton":
            launches.append(_triton_launch(call))
        elif call.name not in _NO_KERNEL:
            launches.append(Launch(call.name, _torch_bytes(call), *_torch_work(call)))
    return launches
