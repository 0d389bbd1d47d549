import argparse
import json

from ..convert import compare, save_plot
from ..convert.comparison import new_figure
from ..loaders.options import DIALECT_CHOICES
from .progress import terminal_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", metavar="A", help="the reference: a safetensors file, a shard index or a folder")
    add("other", metavar="B", help="the checkpoint to measure against it")
    add("--top", type=int, metavar="N", help="list only the N worst layers")
    add("--plot", metavar="FILE", help="also draw the errors to a .png, .svg or .pdf (needs matplotlib)")
    add("--json", action="store_true", help="print every layer as JSON")
    for side in "ab":
        add(
            f"--dialect-{side}",
            choices=DIALECT_CHOICES,
            default="auto",
            help=f"who wrote {side.upper()}, if that is unclear",
        )


def run(args: argparse.Namespace) -> None:
    if args.top is not None and args.top < 0:
        raise ValueError(f"--top must not be negative, but is {args.top}.")
    if args.plot:
        new_figure(args.plot)
    with terminal_progress("Comparing") as progress:
        comparison = compare(args.reference, args.other, dialects=(args.dialect_a, args.dialect_b), progress=progress)
    print(json.dumps(comparison.to_dict(), indent=2) if args.json else comparison.text(args.top))
    if args.plot:
        save_plot(comparison, args.plot)
