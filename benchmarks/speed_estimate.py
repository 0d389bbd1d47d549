"""Estimates a block's time as a share of stock ComfyUI's, by tracing both. Run it with ComfyUI's Python.

It needs no GPU, and measures none: docs/results.md gives the method.
"""

import argparse
from itertools import product

import checkout  # noqa: F401

import support.comfy_host  # noqa: F401

# isort: split
from estimate import tables
from estimate.blocks import BLOCKS
from estimate.cases import DTYPES, Case, Comparison, compare
from estimate.files import FILES
from estimate.rates import GPUS, Gpu, Machine

PARTS = ("shares", "breakdown")


def factor(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    known = {"memory", "launch", *(unit for gpu in GPUS.values() for unit in gpu.teraflops)}
    if name not in known or not float(value) > 0:
        raise argparse.ArgumentTypeError(f"give NAME=FACTOR, above 0, with one of: {', '.join(sorted(known))}")
    return name, float(value)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for flag, choices in {"--gpus": GPUS, "--files": FILES, "--blocks": BLOCKS, "--dtypes": DTYPES}.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--cu128", action="store_true", help="without comfy-kitchen's CUDA kernels, on both sides")
    parser.add_argument("--scale", nargs="+", type=factor, default=[], help="other assumptions, as attention=0.5")
    parser.add_argument(
        "--explain-misses", action="store_true", help="a breakdown for each case that misses its target"
    )
    return parser.parse_args()


def comparisons(arguments: argparse.Namespace, gpus: list[Gpu]) -> list[Comparison]:
    found = []
    for gpu, file, triton in product(gpus, arguments.files, (True, False)):
        cases = [Case(*each) for each in product(arguments.blocks, arguments.dtypes, (False, True))]
        if triton:
            found += compare(
                Machine.usual(gpu, triton, not arguments.cu128),
                file,
                [Case(block, "fp16", False, sums_in_half=True) for block in arguments.blocks]
                + [Case(block, "bf16", False, balanced=True) for block in arguments.blocks],
            )
        found += compare(Machine.usual(gpu, triton, not arguments.cu128), file, cases)
    return found


def print_breakdown(comparison: Comparison) -> None:
    print(f"\n{tables.title(comparison)}\n\n{tables.breakdown(comparison)}")


def print_shares(found: list[Comparison], blocks: list[str]) -> None:
    for block in blocks:
        print(
            f"\nThe {block} block: our time as a share of stock's, or of 16-bit weights' if stock cannot read the file"
        )
        print(f"\n{tables.shares([each for each in found if each.case.block == block])}")
    judged = [each for each in found if tables.target(each) is not None]
    print(f"\n{sum(map(tables.misses, judged))} of {len(judged)} cases with a target miss it.")


def main() -> None:
    arguments = parse_arguments()
    gpus = [GPUS[name].scaled(dict(arguments.scale)) for name in arguments.gpus]
    print("An ESTIMATE from traced calls and published rates. Nothing here ran on a GPU.")
    found = comparisons(arguments, gpus)
    if "shares" in arguments.parts:
        print_shares(found, arguments.blocks)
    if "breakdown" in arguments.parts:
        slowest = max(found, key=lambda each: each.share)
        for comparison in filter(tables.misses, found) if arguments.explain_misses else [slowest]:
            print_breakdown(comparison)


if __name__ == "__main__":
    main()
