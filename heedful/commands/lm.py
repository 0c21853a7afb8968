"""`heedful train lm`."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from heedful.model.errors import InputError
from heedful.options import Groups, add_training

if TYPE_CHECKING:
    from heedful.model.text.tokenizer import Tokenizer

TEXTS = "text or JSON Lines files, folders, or .zip and .tar archives"


def register(groups: Groups) -> None:
    parser = groups.add("train lm", run, "train a language model and its tokenizer on text")
    parser.add_argument("--data", type=Path, nargs="+", required=True, metavar="PATH", help=TEXTS)
    parser.add_argument("--valid", type=Path, nargs="+", metavar="PATH", help="default: the last 2%% of --data")
    parser.add_argument(
        "--operator",
        choices=["selective", "dilution", "softmax"],
        help="of every layer (default: selective); softmax comes with RoPE",
    )
    parser.add_argument(
        "--tokenizer",
        metavar="SOURCE",
        help="a tokenizer.json or SentencePiece file, a model's name or folder, or a hub id (default: learn one)",
    )
    parser.add_argument(
        "--start", metavar="SOURCE", help="a language model to train on, with its own shape and tokenizer"
    )
    parser.add_argument("--no-bos", action="store_true", help="start no window with BOS")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="for tokens (default: ~/.cache/heedful/corpora)")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="also save the result here in 8 bits")
    add_training(parser, ["small", "long", "longer", "tiny", "209m"])


def run(args: Namespace) -> None:
    from heedful.loading import load
    from heedful.model import checkpoint
    from heedful.model.lm import LanguageModel
    from heedful.training.lm.presets import choose
    from heedful.training.lm.run import train_lm
    from heedful.training.team import Team

    start = None if args.start is None else load(args.start)
    if start and not isinstance(start, LanguageModel):
        raise InputError(f"--start needs a language model, and {args.start} is a {start.kind}")
    overrides = ["model.bos=false"] * args.no_bos + args.set
    preset = choose(args.preset, args.operator, overrides, start.config if start else None)
    if args.export:
        if args.out.resolve().is_relative_to(args.export.resolve()) or not checkpoint.is_vacant(args.export):
            raise InputError(f"--export {args.export} must be a new folder, apart from --out")
        if file := next((parent for parent in args.export.parents if parent.is_file()), None):
            raise InputError(f"--export {args.export}: {file} is not a folder")
    tokenizer = named_tokenizer(args.tokenizer) if args.tokenizer else None
    options = {"valid": args.valid, "tokenizer": tokenizer, "device": args.device, "cache": args.cache, "start": start}
    model = train_lm(preset, args.data, args.out, **options)
    if args.export and Team.find().leads:
        model.save(args.export, int8=True)


def named_tokenizer(source: str) -> "Tokenizer":
    """What --tokenizer means: `open_tokenizer`, or a shipped language model's."""
    from heedful.loading import WEIGHTS, shipped
    from heedful.model.text.tokenizer_files import open_tokenizer

    return open_tokenizer(WEIGHTS / source if source in shipped("language model") else source)
