"""The comparisons as Markdown."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product

from .blocks import BLOCKS
from .cases import Comparison
from .counting import Launch
from .files import FILES, READ_BY_STOCK
from .rates import Gpu

# For Wan without a LoRA, where a GPU should gain by INT8. Elsewhere the target is stock's own time.
_GAINS = {("RTX 3090", "fp8-tensor"): 0.60, ("RTX 3090", "nvfp4"): 0.60, ("RTX 4090", "fp8-tensor"): 0.85}
_VIDEO_WITH_LORA, _IMAGE_WITH_LORA = 1.02, 1.06


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def target(comparison: Comparison) -> float | None:
    case, machine = comparison.case, comparison.machine
    if comparison.file not in READ_BY_STOCK or not machine.triton or case.sums_in_half or case.balanced:
        return None
    if case.lora:
        return _VIDEO_WITH_LORA if BLOCKS[case.block].is_video else _IMAGE_WITH_LORA
    file = FILES[comparison.file]
    if case.block != "wan" or file.full_precision or not machine.kitchen_cuda:
        return 1.0
    return _GAINS.get((machine.gpu.name, file.format), 1.0)


def misses(comparison: Comparison) -> bool:
    """Judged to the two decimals that targets have."""
    limit = target(comparison)
    return limit is not None and round(comparison.share, 2) > limit


def _cell(dtypes: list[Comparison]) -> str:
    worst = max(dtypes, key=lambda comparison: comparison.share)
    return f"{worst.share:.2f}" + (f" > {target(worst):.2f}" if misses(worst) else "")


def shares(comparisons: list[Comparison]) -> str:
    """One block's. Each cell is the worse of the dtypes, followed by its target if it misses that."""
    rows = defaultdict(lambda: defaultdict(list))
    for each in comparisons:
        variant = "half" if each.case.sums_in_half else "balanced" if each.case.balanced else each.case.lora
        rows[each.machine.gpu.name, each.file][each.machine.triton, variant].append(each)
    lines = []
    for (gpu, file), cells in rows.items():
        plain = cells[True, False][0]
        ratios = [
            _cell(cells[column])
            for column in (*product((True, False), (False, True)), (True, "half"), (True, "balanced"))
        ]
        kernel = max(plain.kernels, key=plain.kernels.get, default="stock's")
        lines.append([gpu, file, f"{plain.stock_seconds * 1e3:.1f}", *ratios, kernel])
    return markdown(
        [
            "GPU",
            "File",
            "Stock, ms",
            "Triton",
            "and a LoRA",
            "No Triton",
            "and a LoRA",
            "fp16 sums",
            "Balanced",
            "Kernel",
        ],
        lines,
    )


def _totals(launches: list[Launch], gpu: Gpu) -> list[str]:
    if not launches:
        return [""] * 4
    nbytes, flops = sum(map(gpu.bytes_moved, launches)), sum(launch.flops for launch in launches)
    return [str(len(launches)), f"{nbytes / 1e6:.0f}", f"{flops / 1e9:.0f}", f"{gpu.seconds(launches) * 1e3:.3f}"]


def _label(launch: Launch) -> str:
    return f"{launch.name} ({launch.unit})" if launch.unit else launch.name


def breakdown(comparison: Comparison) -> str:
    """By kernel. The launches that both sides make alike share one row."""
    gpu, ours, stock = comparison.gpu, Counter(comparison.ours), Counter(comparison.stock)
    kernels = defaultdict(lambda: ([], []))
    for side, launches in enumerate((ours - stock, stock - ours)):
        for launch in launches.elements():
            kernels[_label(launch)][side].append(launch)
    rows = sorted(kernels.items(), key=lambda row: -max(map(gpu.seconds, row[1])))
    alike = list((ours & stock).elements())
    rows += [("Alike on both sides", (alike, alike)), ("All", (comparison.ours, comparison.stock))]
    header = ["Kernel", "Our launches", "MB", "GFLOP", "ms", "Stock's launches", "MB", "GFLOP", "ms"]
    return markdown(header, [[name, *_totals(mine, gpu), *_totals(theirs, gpu)] for name, (mine, theirs) in rows])


def title(comparison: Comparison) -> str:
    case = comparison.case
    lora = "with a LoRA" if case.lora else "no LoRA"
    kernels = ", ".join(f"{calls} on {kernel}" for kernel, calls in comparison.kernels.most_common())
    model = f"{case.block}, {comparison.file}, {case.dtype}, {lora}"
    return f"{comparison.machine}; {model}: {comparison.share:.3f} ({kernels})"
