"""One tile of one Triton kernel: checked in each way that layers launch the kernel, then timed.

Each probe runs the kernel before it works out the truth. Otherwise a tile that wrote nothing could be handed
memory that still holds the right answer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

import torch
from comfy_kitchen.float_utils import roundup

from ...ops import devices
from ...ops.decode import decode
from ...ops.formats import FORMATS, FP8, PER_CHANNEL, PER_TENSOR, VARIANTS, WHOLE, Format
from ...ops.kernels import tiles
from ...ops.kernels.backend import Backend, Quantizing, Scaling, Tail, load_backend
from ...ops.kernels.expanded import expanded_scheme
from ...ops.kernels.operands import ALIGNMENT, wide_dtype
from ...ops.lora.appending import MOST_RANK
from ...ops.packed import PackedWeight
from ...ops.scheme import Scheme
from ...ops.select import table
from ...ops.select.bound import Bound
from ...ops.select.samples import sample_weight
from ...ops.select.table import Route
from ..bench.workloads import LORA_RANK
from ..flags import DTYPES
from ..stock import calibrated_scale
from .checking import (
    MARGIN_DB,
    PERIOD,
    ROUNDING_ONLY_DB,
    WrongResult,
    distinct_tokens,
    fitting_tokens,
    judge,
    repeated,
    seconds_each,
)
from .layer import KnownLayer
from .planning import layer_scheme, why_not
from .tasks import PASSED, Outcome, TileTask

_LEAST_DB = {4: 20.4 - MARGIN_DB, 8: 31.5 - MARGIN_DB}  # For Gaussian values, by the bits of their codes.

# A probe checks one launch after another, and yields those that are worth timing.
Launches = Iterator[Callable[[], object]]


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    shape: Sequence[int]
    tokens: int
    generator: torch.Generator
    backend: Backend

    def weights(self, formats: Sequence[str]) -> Iterator[PackedWeight]:
        for format in formats:
            yield sample_weight(layer_scheme(format, self.shape), self.generator).to(self.device)


def _formats_with_scales_along_k() -> list[str]:
    """One of each layout."""
    found: dict[Format, str] = {}
    for name, traits in VARIANTS.items():
        if traits.is_grouped or traits.variants[name][1] != WHOLE:
            found.setdefault(traits, name)
    return list(found.values())


def _dequantize(setup: Setup) -> Launches:
    for weight in setup.weights([FP8.variant(PER_TENSOR), *_formats_with_scales_along_k()]):
        launch = partial(setup.backend.dequantize, weight, setup.dtype)
        if not torch.equal(launch(), decode(weight, setup.dtype)):
            raise WrongResult(f"{weight.scheme.variant}: it gave other values than the weight holds")
        yield launch


def _expand(setup: Setup) -> Launches:
    for weight in setup.weights(_formats_with_scales_along_k()):
        launch = partial(setup.backend.expand, weight)
        result = decode(PackedWeight(expanded_scheme(weight.scheme), *launch()), torch.float32)
        truth = decode(weight, torch.float32)
        typical = truth.norm(dim=1, keepdim=True) / truth.shape[1] ** 0.5
        judge(result, truth, typical, _LEAST_DB[8], weight.scheme.variant)
        yield launch


def _checked_quantizing(setup: Setup, format: Format, scaling: Scaling, rank: int) -> Callable[[], object]:
    device, inputs = setup.device, setup.shape[1]
    rows = distinct_tokens(inputs, setup.dtype, setup.generator)
    down = (torch.randn((inputs, rank), generator=setup.generator) / inputs**0.5).to(setup.dtype)
    gains = torch.rand((1, rank), generator=setup.generator) / 2 + 0.5
    tail = Tail(down.to(device), gains.to(device), inputs) if rank else None
    scheme = Scheme(format.name, format.codes, (setup.tokens, inputs + rank))
    given = calibrated_scale(float(rows.abs().max()), scheme, device)
    if given is not None:
        given = given.reshape(1, 1) if scaling is Scaling.EXPECTED else None
    wanted = Quantizing(format, (roundup(setup.tokens, ALIGNMENT), inputs + rank), scaling, given, tail)
    launch = partial(setup.backend.quantize, repeated(rows, setup.tokens, device), wanted)

    codes, scale, block_scale = launch()
    if scale is None:
        scale = torch.ones((1, 1), device=device)
    scheme = Scheme(format.name, format.codes, scheme.shape, PER_CHANNEL if len(scale) > 1 else PER_TENSOR)
    result = decode(PackedWeight(scheme, codes, scale, block_scale), torch.bfloat16)
    x, least_db, what = rows.double(), _LEAST_DB[scheme.code_type.bits], f"{format.name}, {scaling.name.lower()} scale"
    typical = x.norm(dim=1, keepdim=True) / inputs**0.5
    judge(result[:, :inputs], x, typical, least_db, what)
    if rank:
        judge(result[:, inputs:], x @ down.double() * gains, typical, least_db, f"{what}, rank {rank}")
    return launch


def _quantize(scalings: Sequence[Scaling], rank: int, setup: Setup) -> Launches:
    has_grouped_gemms = devices.identify(setup.device).family.startswith("blackwell")
    for format in FORMATS.values() if has_grouped_gemms else [FP8]:
        for scaling in scalings:
            if format.stores_float_scale != (scaling is Scaling.GAIN):
                yield _checked_quantizing(setup, format, scaling, rank)
    if rank:  # The widest LoRA takes the most shared memory, and a tile must have room for it.
        _checked_quantizing(setup, FP8, Scaling.TOKEN, MOST_RANK)


def _rescale(setup: Setup) -> Launches:
    device, outputs = setup.device, setup.shape[0]
    product = distinct_tokens(outputs, wide_dtype(setup.dtype), setup.generator)
    rows, columns = (torch.rand(shape, generator=setup.generator) + 0.5 for shape in ((PERIOD, 1), (1, outputs)))
    bias = (torch.randn(outputs, generator=setup.generator) / 8).to(setup.dtype)
    operands = repeated(product, setup.tokens, device), repeated(rows, setup.tokens, device), columns.to(device)
    launch = partial(setup.backend.rescale, *operands, bias.to(device), setup.dtype)
    typical = product.double().norm(dim=1, keepdim=True) / outputs**0.5 * rows * columns
    judge(launch(), product.double() * rows * columns + bias, typical, ROUNDING_ONLY_DB, "scales and bias")
    yield launch


def _triton_gemms(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> list[tuple[Route, Scheme]]:
    """Each route that has a GEMM of ours, with one layer for each width of block, which compiles differently."""
    card, found = devices.identify(device), {}
    for route in table.ROUTES:
        for scheme in (layer_scheme(format, shape) for format in VARIANTS):
            is_usable = route.triton and route.fits(scheme, card) and not why_not(route, scheme, device, dtype)
            if is_usable and not route.expands:
                found[route.id, scheme.block[1]] = route, scheme
    return list(found.values())


def _gemm(setup: Setup) -> Launches:
    for route, scheme in _triton_gemms(setup.shape, setup.device, setup.dtype):
        layer, linear = KnownLayer(scheme, setup.device, setup.dtype, setup.generator), Bound(route, "triton")
        x = layer.input(setup.tokens)
        for checked in (x[:1], x):
            layer.check_plain(linear, checked, route.sqnr(scheme) - MARGIN_DB)
        yield partial(layer.plain, linear, x)


PROBES: dict[str, Callable[[Setup], Launches]] = {
    "dequantize": _dequantize,
    "expand": _expand,
    "quantize_tokens": partial(_quantize, [Scaling.TOKEN], 0),
    "quantize": partial(_quantize, [Scaling.EXPECTED, Scaling.MEASURED, Scaling.GAIN], 0),
    "quantize_with_lora": partial(_quantize, [Scaling.EXPECTED, Scaling.TOKEN, Scaling.GAIN], LORA_RANK),
    "rescale": _rescale,
    "gemm": _gemm,
}


def kernels_in_use(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> list[str]:
    """A card without FP8 tensor cores runs only the dequantizer."""
    if not devices.identify(device).family:
        return ["dequantize"]
    return [name for name in tiles.CANDIDATES if name != "gemm" or _triton_gemms(shape, device, dtype)]


def check_tile(task: TileTask, device: torch.device, generator: torch.Generator) -> Outcome:
    card, tokens = devices.identify(device), fitting_tokens(task.tokens, task.shape, device)
    setup = Setup(device, DTYPES[task.dtype], task.shape, tokens, generator, load_backend("triton"))

    def use(tile: Sequence[int]) -> None:
        tiles.use_tiles(card, {task.kernel: tiles.Tile(*tile)})

    def launch_with(tile: Sequence[int], launch: Callable[[], object]) -> None:
        use(tile)
        launch()

    times = []
    use(task.tile)
    for launch in PROBES[task.kernel](setup):
        calls = [partial(launch_with, tile, launch) for tile in (task.tile, task.baseline) if tile]
        calls[-1]()  # The baseline may not be loaded yet.
        times.append(seconds_each(calls, device))
        use(task.tile)
    seconds, *baseline = map(geometric_mean, zip(*times, strict=True))
    return Outcome(PASSED, "", {"seconds": seconds, "speedup": baseline[0] / seconds if baseline else None})
