"""The `quantloader` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..loaders.errors import printable

COMMANDS = {
    "demo": "build, load and run a small three-format checkpoint",
    "inspect": "say what a checkpoint holds and how it would run here",
    "doctor": "say which kernel each format gets on this machine, and why",
    "bench": "time our kernels against the alternatives",
    "convert": "write a checkpoint in another format",
    "compare": "measure the error between two checkpoints, layer by layer",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A Windows code page lacks most of the world's letters.

    parser = argparse.ArgumentParser(prog="quantloader", description="Tools for quantized checkpoints.")
    parser.add_argument("--version", action="version", version=f"quantloader {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # Only the chosen command is imported: torch takes seconds, and --help needs none.
            command = import_module(f".{name}", __name__)
            command.add_arguments(subparser)
    args = parser.parse_args(words)

    try:
        status = command.run(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, `head` say, has had enough. Without this, Python complains again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, OSError) as error:
        print(f"quantloader {args.command}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"quantloader {args.command}: cancelled", file=sys.stderr)
        return 130
