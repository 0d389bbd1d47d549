import argparse
import json

from ..loaders.options import CHOICES
from ..loaders.report import inspect

_OPTIONS = {
    "matmul": "which kernels may be used",
    "activations": "how activations are scaled",
    "dialect": "who wrote the file, where that cannot be told from it",
    "quantize": "report on the file as it would be after quantizing on load",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a safetensors or GGUF file, a shard index or a folder")
    parser.add_argument("--layers", action="store_true", help="list every layer")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    for name, summary in _OPTIONS.items():
        parser.add_argument(f"--{name}", choices=CHOICES[name], default=CHOICES[name][0], help=summary)


def run(args: argparse.Namespace) -> None:
    report = inspect(args.path, **{name: getattr(args, name) for name in _OPTIONS})
    print(json.dumps(report.to_dict(), indent=2) if args.json else report.text(layers=args.layers))
