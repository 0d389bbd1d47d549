import argparse
import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..convert import convert
from ..convert.recipe import FORMATS, MIXED_WITH, MIXED_WITH_NOTE, parse_layer_formats
from ..loaders.options import DIALECT_CHOICES
from ..loaders.quantize_formats import full_name
from .progress import terminal_progress


def _lora(text: str) -> tuple[str, float]:
    """FILE or FILE:STRENGTH. A Windows path has a colon of its own."""
    path, _, strength = text.rpartition(":")
    if not os.path.isfile(path) or os.path.exists(text):
        return text, 1.0
    try:
        return path, float(strength)
    except ValueError:
        raise ValueError(f"The strength in {text} is not a number. Write it like 0.8.") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a safetensors file, a shard index or a folder, in any format")
    add("destination", metavar="DST", help="the .safetensors file to write; a dry run needs none").required = False
    add(
        "--format",
        required=True,
        type=full_name,
        choices=FORMATS,
        help="bf16 dequantizes; same keeps each layer's format",
    )
    add("--target-size", metavar="SIZE", help="for mixed: the largest file size, such as 12GB or 11GiB")
    add("--mixed-with", choices=MIXED_WITH, default=MIXED_WITH[0], help=MIXED_WITH_NOTE)
    add("--calibration", metavar="FILE", help="statistics from the Calibrate FP8/NVFP4 node")
    add("--lora", action="append", default=[], metavar="FILE[:STRENGTH]", help="merge a LoRA first; may be repeated")
    add("--allow-unmatched", action="store_true", help="merge a LoRA even if some of its keys match no layer")
    add("--keep", action="append", default=[], metavar="PATTERN", help="leave matching layers in high precision")
    add("--include", action="append", default=[], metavar="PATTERN", help="also quantize matching layers")
    add(
        "--layer-format",
        action="append",
        default=[],
        metavar="PATTERN=FORMAT",
        help="give matching layers another format; may be repeated, and the first match wins",
    )
    add("--dry-run", action="store_true", help="give the bytes in each format, and write nothing")
    add("--no-search", action="store_true", help="use absmax scales: faster, and less accurate")
    add("--block-size", type=int, default=64, metavar="N", help="for fp8-block: columns per scale (default: 64)")
    add("--for-stock", action="store_true", help="write a file that ComfyUI's own loader reads, or refuse")
    add("--for-diffusers", action="store_true", help="write FP8 or NVFP4 that diffusers opens without this pack")
    add("--keep-metadata", action="append", default=[], metavar="KEY", help="also keep this entry of SRC's metadata")
    add("--dialect", choices=DIALECT_CHOICES, default="auto", help="who wrote SRC, where that cannot be told from it")
    add("--cpu", action="store_true", help="do not use a GPU")
    add("--overwrite", action="store_true", help="replace DST if it exists")
    add("--json", action="store_true", help="print the result as JSON")


@contextmanager
def _cancelled_by_sigterm() -> Iterator[None]:
    """So that the temporary file is removed, as after Ctrl+C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def run(args: argparse.Namespace) -> None:
    with _cancelled_by_sigterm(), terminal_progress("Converting") as progress:
        result = convert(
            args.source,
            args.destination,
            args.format,
            loras=[_lora(text) for text in args.lora],
            calibration=args.calibration,
            target_size=args.target_size,
            keep=args.keep,
            include=args.include,
            search=not args.no_search,
            block_size=args.block_size,
            for_stock=args.for_stock,
            for_diffusers=args.for_diffusers,
            dialect=args.dialect,
            overwrite=args.overwrite,
            device="cpu" if args.cpu else None,
            progress=progress,
            layer_formats=parse_layer_formats(args.layer_format),
            mixed_with=args.mixed_with,
            allow_unmatched=args.allow_unmatched,
            dry_run=args.dry_run,
            keep_metadata=args.keep_metadata,
        )
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
