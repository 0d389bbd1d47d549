"""The vendor GEMMs on a CPU, as strict as CUDA's.

Torch's CPU kernels and fake tensors accept much that a GPU refuses. The rules here are those of PyTorch's
`ScaledBlas.cpp`, of cuBLASLt and of comfy-kitchen's CUDA backend. Nothing is shared with the code under test.
"""

import math
import re

import torch
from comfy_kitchen.backends._activations import apply_input_act
from comfy_kitchen.backends.eager import quantization as kitchen_eager
from comfy_kitchen.float_utils import from_blocked

E4M3, E5M2, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
HALVES = (torch.float16, torch.bfloat16)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
KITCHEN_CONVERSIONS = ("quantize_per_tensor_fp8", "dequantize_per_tensor_fp8", "dequantize_nvfp4")


class CudaRuleError(RuntimeError):
    """A call that a real GPU would refuse, or get wrong."""


def require(condition, rule):
    if not condition:
        raise CudaRuleError(rule)


def release(version):
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _up(value, multiple):
    return math.ceil(value / multiple) * multiple


def _values(codes):
    if codes.dtype != FP4:
        return codes.float()
    pairs = codes.view(torch.uint8).long()
    return torch.stack([E2M1[pairs & 15], E2M1[pairs >> 4]], dim=2).flatten(1)


def _with_groups(codes, scale, group, dtype):
    values = _values(codes)
    rows, groups = len(values), values.shape[1] // group
    require(scale.dtype == dtype, f"scales for groups of {group} must be {dtype}")
    require(scale.is_contiguous(), "swizzled scales must be contiguous")
    require(scale.numel() == _up(rows, 128) * _up(groups, 4), "swizzled scales must be padded to 128 x 4")
    stored = scale.view(torch.uint8).view(_up(rows, 128), -1)
    grid = from_blocked(stored, *stored.shape).contiguous().view(dtype).float()
    require(not grid[:, groups:].isnan().any(), "the padding of swizzled scales is read, and must not be NaN")
    return values * grid[:rows, :groups].repeat_interleave(group, 1)


def _int8_rows(values, rotation, dtype):
    """As kitchen's CUDA quantizer, which rotates in float32 and then divides in the input's dtype."""
    if rotation:
        values = kitchen_eager.rotate_int8_convrot_weight(values, rotation)
    peaks = values.nan_to_num(0, torch.inf).abs_().amax(1, keepdim=True).clamp(max=torch.finfo(dtype).max)
    scale = (peaks / 127).clamp(min=1e-30)
    codes = (values.to(dtype).float() / scale.to(dtype).float()).to(dtype).float()
    return codes.round_().nan_to_num_(-128).clamp_(-128, 127), scale


class Vendor:
    """One GPU. `calls` names the recipe of each GEMM that was accepted, and `conversions` kitchen's other kernels."""

    def __init__(self, gpu):
        self.gpu, self.calls, self.conversions, self.triton_launches = gpu, [], [], []
        self.fused_activations = []  # The `input_act` of each INT8 GEMM that had one.

    def _check_operands(self, a, b, bias, out_dtype, *scales):
        gpu = self.gpu
        has_fp8 = gpu.capability >= (8, 9) or gpu.architecture in ("gfx950", "gfx1200", "gfx1201")
        require(has_fp8, "the scaled matmul needs compute capability 8.9")
        require(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0], "the shapes cannot be multiplied")
        require({a.dtype, b.dtype} <= {E4M3, E5M2} or a.dtype == b.dtype == FP4, "operands must be FP8 or FP4")
        require(not a.dtype == b.dtype == E5M2, "two e5m2 matrices cannot be multiplied")
        require(a.is_contiguous() and b.t().is_contiguous(), "A must be row-major and B column-major")
        require(b.shape[0] % 16 == 0 and b.shape[1] % 16 == 0, "K and N must be multiples of 16")
        require(out_dtype in (*HALVES, torch.float32), "the output must be a 16- or 32-bit float")
        if bias is not None:
            require(out_dtype in HALVES, "a float32 output takes no bias")
            require(bias.dtype == out_dtype, "the bias must have the output's dtype")
            require(bias.numel() == b.shape[1] and bias.is_contiguous(), "the bias must be N contiguous values")
        for tensor in (a, b, bias, *scales):
            require(tensor is None or tensor.data_ptr() % 16 == 0, "pointers must be aligned to 16 bytes")

    def _product(self, recipe, a, b, bias, out_dtype, alpha=1.0):
        self.calls.append(recipe)
        y = (a.double() @ b.double().t()).float() * alpha
        return (y if bias is None else y + bias.float()).to(out_dtype)

    def _require_blackwell(self):
        require(self.gpu.capability >= (10, 0), "block-scaled GEMMs need Blackwell")
        require(release(self.gpu.torch) >= (2, 8), "block-scaled GEMMs need torch 2.8")

    def scaled_mm(self, a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
        """`torch._scaled_mm`, which tells the recipe from the scales."""
        self._check_operands(a, b, bias, out_dtype, scale_a, scale_b)
        require(release(self.gpu.torch) >= (2, 5), "this signature needs torch 2.5")
        if scale_a.dtype == E8M0:
            self._require_blackwell()
            require(a.dtype != FP4 and a.shape[1] % 32 == 0, "MXFP8 needs FP8 codes and K in multiples of 32")
            operands = _with_groups(a, scale_a, 32, E8M0), _with_groups(b.t(), scale_b, 32, E8M0)
            return self._product("mxfp8", *operands, bias, out_dtype)
        if a.dtype == FP4:
            require(not use_fast_accum, "FP4 has no fast accumulation")
            return self._nvfp4(a, b, scale_a, scale_b, bias, out_dtype, 1.0)
        require(scale_a.dtype == scale_b.dtype == torch.float32, "scales must be float32")
        if scale_a.numel() == scale_b.numel() == 1:
            alpha = scale_a.reshape(()) * scale_b.reshape(())
            return self._product("tensor", a.float(), b.t().float(), bias, out_dtype, alpha)
        require(scale_a.shape == (len(a), 1) and scale_b.shape == (1, b.shape[1]), "invalid scaling configuration")
        require(scale_a.is_contiguous() and scale_b.stride(1) == 1, "row-wise scales must be contiguous")
        require(not self.gpu.windows, "the row-wise kernel is not built on Windows")
        require(self.gpu.capability in ((8, 9), (9, 0)), "the row-wise kernel is not dependable on this GPU")
        on_stream = self.gpu.capability != (8, 9) or release(self.gpu.torch) >= (2, 12)
        require(on_stream, "the row-wise kernel ignores the current stream")
        require(b.dtype == E4M3, "row-wise needs e4m3 weights")
        if out_dtype != torch.bfloat16:
            require(release(self.gpu.torch) >= (2, 14), "row-wise is known to have other outputs only from torch 2.14")
            require(bias is not None, "row-wise takes its output's type from the bias")
        return self._product("row", a.float(), b.t().float(), bias, out_dtype, scale_a * scale_b)

    def _nvfp4(self, a, b, scale_a, scale_b, bias, out_dtype, alpha):
        self._require_blackwell()
        operands = _with_groups(a, scale_a, 16, E4M3), _with_groups(b.t(), scale_b, 16, E4M3)
        return self._product("nvfp4", *operands, bias, out_dtype, alpha)

    def scaled_mm_v2(
        self,
        a,
        b,
        scale_a,
        scale_recipe_a,
        scale_b,
        scale_recipe_b,
        swizzle_a=None,
        swizzle_b=None,
        bias=None,
        output_dtype=torch.bfloat16,
        use_fast_accum=False,
    ):
        """`F.scaled_mm`, for the recipes that we or kitchen's eager backend ask of it."""
        require(release(self.gpu.torch) >= (2, 10), "F.scaled_mm needs torch 2.10")
        if isinstance(scale_a, list):
            self._check_operands(a, b, bias, output_dtype, *scale_a, *scale_b)
            for outer in (scale_a[1], scale_b[1]):
                require(outer.dtype == torch.float32 and outer.numel() == 1, "tensor scales must be one float32")
            return self._nvfp4(a, b, scale_a[0], scale_b[0], bias, output_dtype, scale_a[1] * scale_b[1])
        if (scale_recipe_a.name, scale_recipe_b.name) != ("BlockWise1x128", "BlockWise128x128"):
            return self.scaled_mm(a, b, scale_a, scale_b, bias, None, output_dtype, use_fast_accum)
        self._check_operands(a, b, bias, output_dtype, scale_a, scale_b)
        require(self.gpu.capability[0] == 9, "128x128 scaling needs Hopper")
        require(release(self.gpu.runtime) >= (12, 9), "128x128 scaling needs cuBLASLt 12.9")
        (m, k), n = a.shape, b.shape[1]
        tiles = math.ceil(k / 128)
        require(m % 4 == 0 and not use_fast_accum, "128x128 scaling needs M in multiples of 4, and full accumulation")
        require(scale_a.dtype == scale_b.dtype == torch.float32, "scales must be float32")
        require(scale_a.shape == (m, tiles) and scale_a.stride() == (1, m), "A's scales must be M-major")
        require(scale_b.shape == (_up(tiles, 4), math.ceil(n / 128)), "B's scales must be padded to 4 along K")
        require(scale_b.stride() == (1, _up(tiles, 4)), "B's scales must be K-major")
        spread = scale_b.t().repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
        operands = a.float() * scale_a.repeat_interleave(128, 1)[:, :k], b.t().float() * spread
        return self._product("tile", *operands, bias, output_dtype)

    def kitchen_nvfp4(
        self, a, b, tensor_scale_a, tensor_scale_b, block_scale_a, block_scale_b, bias=None, out_dtype=None
    ):
        """`scaled_mm_nvfp4` of kitchen's CUDA backend."""
        require(a.dtype == b.dtype == torch.uint8, "kitchen takes FP4 codes as uint8")
        require(len(a) % 16 == 0, "kitchen's own callers pad M to 16")
        require(out_dtype in HALVES, "kitchen's NVFP4 GEMM has only 16-bit outputs")
        for codes, scale in ((a, block_scale_a), (b, block_scale_b)):
            require(scale.shape == (_up(len(codes), 128), _up(codes.shape[1] // 8, 4)), "invalid block scale shape")
        alpha = tensor_scale_a * tensor_scale_b
        require(alpha.dtype == torch.float32 and alpha.shape in ((), (1,)), "alpha must be one float32")
        a, b = a.view(FP4), b.view(FP4).t()
        self._check_operands(a, b, bias, out_dtype, block_scale_a, block_scale_b)
        return self._nvfp4(a, b, block_scale_a, block_scale_b, bias, out_dtype, alpha)

    def kitchen_int8(
        self,
        x,
        weight,
        weight_scale,
        bias=None,
        out_dtype=None,
        convrot=False,
        convrot_groupsize=256,
        input_act=None,
        **newer,
    ):
        """`int8_linear` of kitchen's CUDA backend."""
        require(self.gpu.kitchen_cuda and self.gpu.capability >= (7, 5), "kitchen's INT8 kernels are not available")
        require(weight.dtype == torch.int8 and weight_scale.dtype == torch.float32, "INT8 needs float32 scales")
        require(not any(map(torch.is_tensor, newer.values())), "the emulator lacks these arguments")
        shape, dtype, x = x.shape[:-1], x.dtype, apply_input_act(x.reshape(-1, x.shape[-1]).float(), input_act)
        require(x.shape[1] == weight.shape[1], "K must agree")
        require(not convrot or x.shape[1] % convrot_groupsize == 0, "K must fit the rotation")
        self.fused_activations += [input_act] if input_act else []
        require(len(weight) % 8 == 0, "cuBLAS's INT8 GEMM needs N in multiples of 8")
        self.calls.append("int8")
        codes, x_scale = _int8_rows(x, convrot_groupsize if convrot else 0, dtype)
        y = codes @ weight.float().t() * x_scale * weight_scale.view(1, -1)
        return (y if bias is None else y + bias.float()).to(out_dtype).view(*shape, -1)

    def quantize_int8_convrot_weight(self, weight, group_size, stochastic_rounding=0):
        if stochastic_rounding:
            return kitchen_eager.quantize_int8_convrot_weight(weight, group_size, stochastic_rounding)
        codes, scale = _int8_rows(weight.float(), group_size, weight.dtype)
        return codes.to(torch.int8), scale

    def _conversion(self, name, data, scale=None):
        require(data.is_contiguous() and data.data_ptr() % 16 == 0, "kitchen's kernels load 16 aligned bytes at a time")
        require(data.numel() % 16 == 0 and data.numel() < 2**32, "kitchen's kernels count whole vectors, in 32 bits")
        require(scale is None or (scale.dtype, scale.numel()) == (torch.float32, 1), "the scale must be one float32")
        self.conversions.append(name)

    def quantize_per_tensor_fp8(self, x, scale, output_type=E4M3):
        """It clamps, and turns NaN into the lowest code."""
        self._conversion("quantize_fp8", x, scale)
        top = torch.finfo(output_type).max
        return (x.float() / scale).nan_to_num(-top).clamp(-top, top).to(output_type)

    def dequantize_per_tensor_fp8(self, x, scale, output_type=torch.bfloat16):
        self._conversion("dequantize_fp8", x, scale)
        return (x.float() * scale).to(output_type)

    def dequantize_nvfp4(self, qx, per_tensor_scale, block_scales, output_type=torch.bfloat16):
        self._conversion("dequantize_nvfp4", qx, per_tensor_scale)
        require(len(qx) % 16 == 0 and output_type in HALVES, "kitchen's NVFP4 dequantizer needs 16 rows and 16 bits")
        high_first = (qx << 4 | qx >> 4).view(FP4)
        return (_with_groups(high_first, block_scales, 16, E4M3) * per_tensor_scale).to(output_type)
