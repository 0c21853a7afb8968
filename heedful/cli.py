"""The `heedful` command."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from heedful import __version__, commands
from heedful.model.errors import InputError
from heedful.options import Groups


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="heedful", description="Serve, train and inspect attention models.")
    parser.add_argument("--version", action="version", version=f"heedful {__version__}")
    groups = Groups(parser)
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").register(groups)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        args.run(args)
    except BrokenPipeError:  # as in `heedful generate … | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"heedful: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
