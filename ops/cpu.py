"""The CPU kernel: decodes a panel of rows, multiplies it, and moves on, never holding the whole float weight."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F

from .cpu_decode import LOOK_UP_ELEMENTS, RowDecoder, decode_small
from .packed import PackedWeight

# With the decoder's few MiB, these bound a call's scratch at any token count.
PANEL_BYTES = 10 << 20  # Decoded rows of the weight.
INPUT_BYTES = 8 << 20  # Tokens that need a cast or a contiguous copy.
PRODUCT_BYTES = 4 << 20  # Their product, on its way into the result.

MANY_TOKENS = 32  # From here the matmul outweighs the decoding.
ONEDNN_TOKENS = 8  # Below this MKL starts up quicker.

Matmul = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


@cache
def has_bf16_matmul() -> bool:
    """Without these instructions torch emulates a BF16 matmul, several times slower than a float32 one."""
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _onednn_linear(x: torch.Tensor, panel: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, panel, bias, "none", [], "")


@cache
def has_onednn_linear() -> bool:
    """`F.linear` takes float32 to MKL, which runs at half speed on AMD's AVX-512. The oneDNN op is private to torch."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    ones = torch.ones((2, 2), dtype=torch.float32, device="cpu")
    try:
        return bool((_onednn_linear(ones, ones, ones[0]) == 3).all())
    except (AttributeError, RuntimeError):
        return False


def _choose_matmul(tokens: int, dtype: torch.dtype) -> tuple[Matmul, torch.dtype]:
    if dtype == torch.float64:
        return F.linear, dtype
    if tokens >= ONEDNN_TOKENS and torch.backends.mkldnn.enabled:
        if dtype == torch.bfloat16 and tokens >= MANY_TOKENS and has_bf16_matmul():
            return F.linear, dtype
        if has_onednn_linear():
            return _onednn_linear, torch.float32
    return F.linear, torch.float32


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous and of `dtype`, with one copy at most."""
    return tensor.contiguous() if tensor.dtype == dtype else tensor.to(dtype, memory_format=torch.contiguous_format)


def _is_small(weight: PackedWeight) -> bool:
    return weight.qdata.numel() <= LOOK_UP_ELEMENTS


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """A new contiguous tensor of the weight's logical shape, computed in float32 and rounded once."""
    if _is_small(weight):
        return _cast(decode_small(weight), dtype)
    return RowDecoder(weight).fill(weight.qdata.new_empty(weight.scheme.shape, dtype=dtype), 0)


def linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, rounded: bool = False) -> torch.Tensor:
    """As `selector.linear`. Activations stay unquantized, and sums are kept in float32 or wider.

    `rounded`: each panel is rounded to `x`'s dtype first, as the dequantized weight is.
    """
    tokens = x.shape[0]
    outputs, inputs = weight.scheme.shape
    if tokens < MANY_TOKENS and _is_small(weight) and not rounded:
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        bias = None if bias is None else _cast(bias, dtype)
        return _cast(F.linear(_cast(x, dtype), _cast(decode_small(weight), dtype), bias), x.dtype)

    matmul, dtype = _choose_matmul(tokens, x.dtype)
    decoder = RowDecoder(weight)
    row_bytes = inputs * dtype.itemsize
    # Each panel costs a pass over `x`. With few tokens that is cheap, and a panel that stays in cache wins.
    chunks = max(1, PANEL_BYTES // (decoder.chunk_rows * row_bytes)) if tokens >= MANY_TOKENS else 1
    rows = min(outputs, chunks * decoder.chunk_rows)
    most_tokens = max(1, PRODUCT_BYTES // (rows * dtype.itemsize))
    if tokens * row_bytes <= INPUT_BYTES:
        source = _cast(x, dtype)
    else:
        source = x
        if x.dtype != dtype or not x.is_contiguous():
            most_tokens = min(most_tokens, max(1, INPUT_BYTES // row_bytes))
    batches = -(-tokens // most_tokens)

    result = x.new_empty((tokens, outputs))
    scratch = x.new_empty((rows, inputs), dtype=dtype)
    parts = list(zip(source.tensor_split(batches), result.tensor_split(batches), strict=True))
    for start in range(0, outputs, rows):
        panel = decoder.fill(scratch[: outputs - start], start)
        if rounded:
            panel.copy_(panel.to(x.dtype))
        panel_bias = None if bias is None else _cast(bias[start : start + rows], dtype)
        for batch, target in parts:
            target[:, start : start + rows] = matmul(_cast(batch, dtype), panel, panel_bias)
    return result


def exact_linear(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` on the dequantized weight. A matmul that torch would emulate runs in float32, on the same values."""
    is_emulated = x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not has_bf16_matmul())
    if is_emulated and len(x) >= ONEDNN_TOKENS:
        return linear(x, weight, bias, rounded=True)
    return F.linear(x, dequantize(weight, x.dtype), bias)


def add_low_rank(y: torch.Tensor, x: torch.Tensor, down: torch.Tensor, gains: torch.Tensor, up: torch.Tensor) -> None:
    """Adds `(x @ down * gains) @ up` to the 2-D `y`, on the matmul that `linear` uses. Not for autograd or compile."""
    matmul, dtype = _choose_matmul(x.shape[0], x.dtype)
    if matmul is F.linear and dtype == x.dtype:
        y.addmm_((x @ down).mul_(gains), up)
        return
    down, up = _cast(down.t(), dtype), _cast(up.t(), dtype)
    most_tokens = max(1, PRODUCT_BYTES // ((x.shape[1] + y.shape[1]) * dtype.itemsize))
    for batch, target in zip(x.split(most_tokens), y.split(most_tokens), strict=True):
        hidden = matmul(_cast(batch, dtype), down, None).mul_(gains)
        target.add_(matmul(hidden, up, None).to(y.dtype))
