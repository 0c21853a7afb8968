"""What the commands share: their place in the parser, and common options."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from heedful.model.errors import InputError

if TYPE_CHECKING:
    from _typeshed import Incomplete

    from heedful.model.base import Model

M = TypeVar("M", bound="Model")

GROUPS = {"train": "train a model", "eval": "measure a model's quality", "bench": "measure speed"}


class Groups:
    """Adds commands by their words, such as "serve" or "train lm"."""

    def __init__(self, parser: ArgumentParser) -> None:
        self._levels: dict[str, Incomplete] = {"": parser.add_subparsers(required=True, metavar="COMMAND")}

    def add(self, words: str, run: Callable[[Namespace], None], summary: str) -> ArgumentParser:
        group, _, name = words.rpartition(" ")
        if group not in self._levels:
            parent = self._levels[""].add_parser(group, help=GROUPS[group], description=GROUPS[group])
            self._levels[group] = parent.add_subparsers(required=True, metavar="WHAT")
        parser: ArgumentParser = self._levels[group].add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=run)
        return parser


def add_device(parser: ArgumentParser, *, dtype: bool = True) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: CUDA if present)")
    if dtype:
        parser.add_argument(
            "--dtype",
            choices=["float32", "bfloat16", "float16"],
            help="default: bfloat16 for language models on CUDA, otherwise float32",
        )


def add_tokenizer(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer",
        metavar="SOURCE",
        help="a tokenizer.json or SentencePiece file, a folder or a hub id (default: the language model's own)",
    )
    parser.add_argument(
        "--bos",
        type=_bos,
        nargs="?",
        const=True,
        metavar="ID",
        help="the token that starts each prompt: an id, none, or with no value the tokenizer's (default: the model's)",
    )
    add_base(parser)


def add_base(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--base", metavar="SOURCE", help="an adapter's base model, if it has moved: a folder or a hub id"
    )


def overrides(args: Namespace) -> dict[str, Any]:
    """Those of `add_tokenizer`'s options that were given, as arguments for `heedful.load`."""
    return {name: value for name in ("tokenizer", "bos", "base") if (value := getattr(args, name, None)) is not None}


def add_training(parser: ArgumentParser, presets: Sequence[str]) -> None:
    """The options of every trainer. The first preset is the default."""
    parser.add_argument("--out", type=Path, required=True, help="the checkpoint's folder; a run found there resumes")
    parser.add_argument("--preset", choices=presets, default=presets[0], help="default: %(default)s")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="override a field of the preset, such as schedule.steps=500; may repeat",
    )
    add_device(parser, dtype=False)


def load_model(source: str, args: Namespace, kind: type[M]) -> M:
    """Open `source` as the options of `add_device` and `add_tokenizer` ask, and check that it is a `kind`."""
    import torch

    from heedful.loading import load
    from heedful.model.devices import pick_device

    model = load(
        source, pick_device(args.device), getattr(torch, args.dtype) if args.dtype else None, **overrides(args)
    )
    if not isinstance(model, kind):
        raise InputError(f"{source} is a {model.kind}, and this command needs a {kind.kind}")
    return model


def _bos(value: str) -> bool | int:
    if value != "none" and not value.isdecimal():
        raise ArgumentTypeError(f"expected a token's id or none; got {value!r}")
    return value != "none" and int(value)
