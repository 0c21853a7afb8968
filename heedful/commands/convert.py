"""`heedful convert`, and `heedful eval conversion`."""

from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from heedful.commands.eval import check_trials, count
from heedful.commands.lm import TEXTS
from heedful.model.errors import InputError
from heedful.options import Groups, add_device, add_tokenizer, load_model

OVER = 1.15  # times --keep, above which the report's share is worth a warning


def register(groups: Groups) -> None:
    parser = groups.add("convert", convert, "train an adapter that shrinks a pretrained model's cache, at some loss")
    parser.add_argument("model", metavar="MODEL", help="a language model with softmax attention: a folder or a hub id")
    parser.add_argument("--data", type=Path, nargs="+", required=True, metavar="PATH", help=TEXTS)
    parser.add_argument("--valid", type=Path, nargs="+", metavar="PATH", help="default: the end of --data")
    parser.add_argument("--out", type=Path, required=True, help="the adapter's folder; a run found there resumes")
    parser.add_argument("--keep", type=share, default=0.1, help="the share of the cache's bytes (default: %(default)s)")
    summary = "override a setting, such as schedule.steps=500; may repeat"
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help=summary)
    add_device(parser, dtype=False)
    parser.set_defaults(dtype=None)

    parser = groups.add("eval conversion", evaluate, "a converted model against its original")
    parser.add_argument("--model", required=True, metavar="SOURCE", help="an adapter")
    parser.add_argument("--data", type=Path, nargs="+", required=True, metavar="PATH", help=f"held-out {TEXTS}")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="also write the results there")
    parser.add_argument("--length", type=count, metavar="TOKENS", help="default: 8K, or the model's limit if lower")
    parser.add_argument("--windows", type=count, default=32, help="of text, at most (default: %(default)s)")
    parser.add_argument("--trials", type=count, default=112, help="of each retrieval, rounded up to a multiple of 56")
    parser.add_argument("--baselines", action="store_true", help="add sinks + window and H2O, at equal memory")
    parser.add_argument("--curve", action="store_true", help="add the loss with 50%% down to 5%% of the cache")
    add_device(parser)
    add_tokenizer(parser)


def share(text: str) -> float:
    """Such as 0.1 or 10%."""
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < value < 1:
        raise ArgumentTypeError(f"must be between 0 and 1, such as 0.1 or 10%; got {text}")
    return value


def convert(args: Namespace) -> None:
    from heedful import Engine
    from heedful.model.lm import LanguageModel
    from heedful.training.convert import run
    from heedful.training.convert.report.run import tables
    from heedful.training.state import check_out

    check_out(args.out)
    original = load_model(args.model, args, LanguageModel)
    preset = run.preset_for(original, args.keep, args.set)
    report = run.convert(original, Engine, preset, args.data, args.out, args.valid)
    print(f"\n{tables(report)}\n")
    if (held := report.results["converted"].gaps["text"].share) > OVER * preset.keep:
        print(f"On the report's text it holds {held:.1%}, not {preset.keep:.1%}: try more steps, or more --valid text")
    print(f"The adapter and this report are in {args.out}")


def evaluate(args: Namespace) -> None:
    from heedful import Engine
    from heedful.model.lm import LanguageModel
    from heedful.training.convert.preset import SHORTEST
    from heedful.training.convert.report.run import measure, tables, write
    from heedful.training.convert.run import usual_context
    from heedful.training.evals import needle
    from heedful.training.evals.texts import Texts
    from heedful.training.lm.corpus import read_documents
    from heedful.training.lm.scoring import check_window

    check_trials(args.trials)
    model, texts = load_model(args.model, args, LanguageModel), Texts(read_documents(args.data))
    if model.config.selector is None:
        raise InputError(f"{args.model} is not a converted model: `heedful convert` makes one")
    check_window(model, length := args.length or usual_context(model))
    if length < SHORTEST:
        raise InputError(f"--length must be at least {SHORTEST}; got {length}")
    needle.check(model, texts, [length])
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    options = {"baselines": args.baselines, "curve": args.curve}
    report = measure(model, Engine, texts, length, args.windows, args.trials, **options)
    print(tables(report))
    if args.out:
        write(report, args.out / "conversion")
