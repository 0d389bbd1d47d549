"""The workloads of `quantloader bench`, one layer or a Wan block, and the run of its contenders on one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

from ...loaders.errors import shortened
from ...ops.lora.forms import LowRank
from ...ops.quantize import quantize
from ...ops.select import selector
from ..stock import calibrated_scale, comfyui_backends
from .contenders import CONTENDERS, Layer, Linear, reads
from .measure import CLOCKS, median_seconds, peak_bytes

WAN_BLOCKS = {"wan-1.3b": (1536, 8960), "wan-14b": (5120, 13824)}  # Model width, feed-forward width.
HEAD_WIDTH = 128
TEXT_TOKENS = 512
VIDEO_TOKENS = 32_760  # Wan at 832x480, 81 frames.
LORA_RANK = 64
COMPARED_TOKENS = 1024  # Enough for the error, and spares a GPU a float32 copy of a video's activations.
LORA_SHARE = 0.02  # Of the weight's norm.


@dataclass(frozen=True)
class Workload:
    name: str
    shapes: tuple[tuple[int, int], ...]  # (outputs, inputs) of each linear layer. The first takes the input.
    forward: Callable[[Sequence[Linear], torch.Tensor], torch.Tensor]
    tokens: tuple[int, ...]


def single_layer(shape: tuple[int, int], tokens: Sequence[int]) -> Workload:
    return Workload(f"{shape[0]}x{shape[1]}", (shape,), lambda linears, x: linears[0](x), tuple(tokens))


def wan_block(width: int, hidden: int, tokens: Sequence[int]) -> Workload:
    if width % HEAD_WIDTH:
        raise ValueError(f"A Wan block's width must be a multiple of {HEAD_WIDTH}, not {width}.")
    shapes = ((width, width),) * 8 + ((hidden, width), (width, hidden))
    return Workload(f"Wan block {width}/{hidden}", shapes, _wan_forward, tuple(tokens))


def _attention(linears: Sequence[Linear], x: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
    query, key, value, output = linears
    parts = F.rms_norm(query(x), x.shape[1:], eps=1e-6), F.rms_norm(key(context), x.shape[1:], eps=1e-6), value(context)
    q, k, v = (part.unflatten(1, (-1, HEAD_WIDTH)).transpose(0, 1).unsqueeze(0) for part in parts)
    return output(F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1))


def _wan_forward(linears: Sequence[Linear], x: torch.Tensor) -> torch.Tensor:
    """Self-attention, attention to the text, and the feed-forward. Rotary embedding and modulation are left out."""
    # Every contender must see the same text, and only its size matters: the first video tokens stand in for it.
    text = x[torch.arange(TEXT_TOKENS, device=x.device) % len(x)]
    normed = F.layer_norm(x, x.shape[1:])
    x = x + _attention(linears[:4], normed, normed)
    x = x + _attention(linears[4:8], F.layer_norm(x, x.shape[1:]), text)
    return x + linears[9](F.gelu(linears[8](F.layer_norm(x, x.shape[1:])), approximate="tanh"))


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    contenders: tuple[str, ...]
    matmul: str = "auto"
    activations: str = "auto"
    repeats: int = 5
    clock: str = "wall"
    lora_rank: int = 0


@dataclass
class Result:
    workload: str
    tokens: int
    format: str
    contender: str
    kernel: str = ""  # For ours, those that were counted. For the others, how they were called.
    seconds: float | None = None
    peak_bytes: int | None = None  # Beyond the weights and the input. The result is part of it.
    error: float | None = None  # Relative, against the unquantized weights and their LoRAs in float32.
    failure: str | None = None


@contextmanager
def _noting_failure(*rows: Result) -> Iterator[None]:
    """A peer that lacks a kernel for this device or shape, or runs out of memory, must not end the comparison."""
    try:
        yield
    except Exception as error:
        for row in rows:
            row.failure = shortened(f"{type(error).__name__}: {error}".splitlines()[0])


def random_values(shape: Sequence[int], seed: int, settings: Settings, spread: float = 1) -> torch.Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.mul_(spread).to(settings.device, settings.dtype)


def random_layer(shape: tuple[int, int], format: str, settings: Settings, seed: int = 1) -> Layer:
    weight = random_values(shape, 2 * seed, settings, spread=shape[1] ** -0.5)
    # Quantizing needs FP8 dtypes, which only these devices are sure to have.
    packed = quantize(weight if settings.device.type == "cuda" else weight.cpu(), format, search=False)
    packed = packed.to(settings.device).with_policy(settings.matmul, settings.activations)
    bias = random_values(shape[:1], 2 * seed + 1, settings, spread=0.02)
    return Layer(weight, bias, packed, _random_lora(shape, settings, seed) if settings.lora_rank else None)


def _random_lora(shape: tuple[int, int], settings: Settings, seed: int) -> LowRank:
    (outputs, inputs), rank = shape, settings.lora_rank
    down = random_values((rank, inputs), 1000 + 2 * seed, settings, spread=inputs**-0.5)
    up = random_values((outputs, rank), 1001 + 2 * seed, settings, spread=LORA_SHARE * rank**-0.5)
    return LowRank(up, down)


def _in_float32(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, layer.patched(layer.weight), layer.bias.float())


def _calibrated(workload: Workload, layers: Sequence[Layer], settings: Settings) -> list[Layer]:
    """Each with an `input_scale` from its own input, as in a published file. Without one, kitchen scans NVFP4's."""
    calibrated = list(layers)

    def observe(index: int, x: torch.Tensor) -> torch.Tensor:
        layer = layers[index]
        scale = calibrated_scale(float(x.abs().max()), layer.packed.scheme, x.device)
        calibrated[index] = replace(layer, packed=replace(layer.packed, input_scale=scale))
        return _in_float32(layer, x)

    x = random_values((min(max(workload.tokens), COMPARED_TOKENS), workload.shapes[0][1]), 0, settings)
    workload.forward([partial(observe, index) for index in range(len(layers))], x.float())
    return calibrated


def _measure(
    workload: Workload,
    layers: Sequence[Layer],
    models: dict[str, list[Linear]],
    rows: dict[str, Result],
    x: torch.Tensor,
    settings: Settings,
) -> None:
    truth = workload.forward([partial(_in_float32, layer) for layer in layers], x.float())[:COMPARED_TOKENS].clone()
    calls = {}
    for name, linears in models.items():
        row, call = rows[name], partial(workload.forward, linears, x)
        with _noting_failure(row):
            call()  # Compiles kernels, and has ours checked.
            before, loras_before = selector.call_totals(), selector.lora_calls.copy()
            error = float((call()[:COMPARED_TOKENS] - truth).norm() / truth.norm())
            if not math.isfinite(error):
                raise ArithmeticError("the result holds NaN or infinity")
            row.error, row.peak_bytes = error, peak_bytes(call, settings.device)
            row.kernel = " + ".join(sorted(selector.call_totals() - before)) or row.kernel
            if ways := selector.lora_calls - loras_before:
                row.kernel += f", LoRA {' + '.join(sorted(ways))}"
            calls[name] = call
    for name, seconds in median_seconds(calls, settings.device, settings.repeats, CLOCKS[settings.clock]).items():
        rows[name].seconds = seconds


@torch.inference_mode()
@comfyui_backends()
def compare(workload: Workload, format: str, settings: Settings) -> list[Result]:
    """A row for each token count and each contender that reads the format."""
    names = [name for name in settings.contenders if reads(name, format)]
    rows = {tokens: {name: Result(workload.name, tokens, format, name) for name in names} for tokens in workload.tokens}
    every_row = [row for group in rows.values() for row in group.values()]
    layers, merged = [], []
    with _noting_failure(*every_row):
        made = [random_layer(shape, format, settings, seed) for seed, shape in enumerate(workload.shapes, 1)]
        layers = _calibrated(workload, made, settings)
        merged = [layer.merged() for layer in layers]
    if not merged:
        return every_row
    models = {}
    for name in names:
        own_rows = [group[name] for group in rows.values()]
        with _noting_failure(*own_rows):
            built = [CONTENDERS[name](layer) for layer in (layers if name == "ours" else merged)]
            models[name] = [linear for linear, _ in built]
            for row in own_rows:
                row.kernel = built[0][1]
    for tokens, group in rows.items():
        with _noting_failure(*group.values()):
            x = random_values((tokens, workload.shapes[0][1]), 0, settings)
            _measure(workload, layers, models, group, x, settings)
    return every_row
