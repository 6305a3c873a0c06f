"""The `treadle` command."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence

import anyio

from treadle.backend import version
from treadle.cli import bench, generate, info, inspection, serve, warm
from treadle.cli.text import printable
from treadle_interfaces import TreadleError

_COMMANDS = {
    "generate": generate,
    "serve": serve,
    "info": info,
    "inspect": inspection,
    "bench": bench,
    "warm": warm,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("treadle", description="A tensor runtime for services.")
    parser.add_argument("--version", action="version", version=version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may not be UTF-8.
    try:
        anyio.run(options.run, options)
    except (BrokenPipeError, KeyboardInterrupt):
        sys.exit(130)
    except (TreadleError, OSError) as error:
        sys.exit(f"treadle: {printable(' '.join(str(error).split()))}")
