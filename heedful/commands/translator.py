"""`heedful train translator`, `heedful eval translator` and `heedful bench translator`."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, add_training, load_model

if TYPE_CHECKING:
    from heedful.model.translation.base import Translator
    from heedful.training.translation.evaluate import HeldOut


def register(groups: Groups) -> None:
    parser = groups.add("train translator", train, "train a translator on sentence pairs")
    _add_data(parser, need_languages=True)
    parser.add_argument(
        "--score",
        choices=["dot", "general", "additive"],
        help="how the decoder's state scores a source token (default: general)",
    )
    add_training(parser, ["cpu", "gpu", "multi30k"])

    parser = groups.add("eval translator", evaluate, "measure a translator's BLEU and chrF")
    _add_test(parser)
    parser.add_argument("--lowercase", action="store_true", help="ignore case when scoring")

    parser = groups.add("bench translator", bench, "time one sentence over HTTP, and a file against transformers")
    _add_test(parser)
    parser.add_argument("--baseline", default="google-t5/t5-small", help="a hub id or a folder (default: %(default)s)")


def _add_data(parser: ArgumentParser, need_languages: bool) -> None:
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument(
        "--data",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a file of tab-separated pairs, two files aligned by line, or a folder with train, valid and test files",
    )
    data.add_argument("--download", choices=["tatoeba", "multi30k"], help="fetch this set, unless it is in the cache")
    parser.add_argument("--source", required=need_languages, help="the language to translate from, such as en")
    parser.add_argument("--target", required=need_languages, help="the language to translate into, such as fr")


def _add_test(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="en-fr", help="a shipped name, a folder or a hub id (default: %(default)s)")
    _add_data(parser, need_languages=False)
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="default: %(default)s")
    parser.add_argument("--beam-size", type=int, default=4, help="default: %(default)s")
    add_device(parser)


def train(args: Namespace) -> None:
    from heedful.model.devices import pick_device
    from heedful.model.translation.recurrent import TranslatorConfig
    from heedful.training import loop
    from heedful.training.state import check_out
    from heedful.training.translation.corpus import Corpus
    from heedful.training.translation.recipe import PRESETS, TranslatorRecipe

    options = [f"model.score={args.score}"] if args.score else []
    preset, device = PRESETS[args.preset].override(options + args.set), pick_device(args.device)
    languages = args.source, args.target
    TranslatorConfig.parse({"source": args.source, "target": args.target})
    check_out(args.out)
    pairs, held_out = Corpus(languages, args.data or (), args.download).for_training()
    print(f"{len(pairs)} pairs to train on, and {len(held_out)} to validate on", flush=True)
    loop.train(TranslatorRecipe(preset, languages, pairs, held_out, device), args.out)


def evaluate(args: Namespace) -> None:
    model, test = _open_test(args)
    started = time.perf_counter()
    translations = test.translate(model, args.beam_size)
    seconds = time.perf_counter() - started
    scores = test.score(translations, args.lowercase)
    print(f"{'-'.join(test.languages)}: {len(translations)} sentences in {seconds:.1f} s, beam size {args.beam_size}")
    print(f"BLEU {scores.bleu:.2f}  {scores.signatures[0]}\nchrF {scores.chrf:.2f}  {scores.signatures[1]}")


def bench(args: Namespace) -> None:
    from heedful.bench.translator import report

    report(args.model, *_open_test(args), args.baseline, args.beam_size)


def _open_test(args: Namespace) -> "tuple[Translator, HeldOut]":
    from heedful.model.translation.base import Translator
    from heedful.training.translation.corpus import Corpus
    from heedful.training.translation.evaluate import HeldOut

    model = load_model(args.model, args, Translator)
    fitting = [pair for pair in model.pairs if args.source in (None, pair[0]) and args.target in (None, pair[1])]
    if len(fitting) != 1:
        offered = ", ".join("-".join(pair) for pair in model.pairs[:20])
        raise InputError(f"--source and --target must pick one of the pairs that {args.model} translates: {offered}")
    return model, HeldOut(fitting[0], Corpus(fitting[0], args.data or (), args.download).read(args.split))
