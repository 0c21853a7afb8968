"""The `heedful` command."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from heedful import __version__, commands
from heedful.model.errors import InputError, is_out_of_memory
from heedful.options import Groups
from heedful.serve.errors import GenerationError

NO_MEMORY = "out of memory: try a shorter input, a smaller model or --dtype, or a device with more free memory"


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
    except Exception as error:
        lacks_memory = is_out_of_memory(error)
        if not lacks_memory and not isinstance(error, InputError | GenerationError | OSError):
            raise
        print(f"heedful: {NO_MEMORY if lacks_memory else error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
