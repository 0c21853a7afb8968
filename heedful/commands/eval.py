"""`heedful eval needle`, `books` and `loss`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, add_tokenizer, load_model
from heedful.serve.engine.limits import MAX_CONTEXT
from heedful.training.evals.facts import SETTINGS, WORDINGS

if TYPE_CHECKING:
    from heedful.model.config import Config

MOST_TRIALS = 5600


def register(groups: Groups) -> None:
    parser = groups.add("eval needle", eval_needle, "find a planted keyword, by length and depth")
    _add_common(parser, needs_data=False)
    add_lengths(parser)
    parser.add_argument("--settings", choices=SETTINGS, nargs="+", help="default: all, or filler if there is no --data")
    parser.add_argument("--trials", type=count, default=56, help="a length, rounded up to a multiple of %(default)s")
    parser.add_argument("--fact", choices=WORDINGS, default="keyword", help="what is planted (default: %(default)s)")

    parser = groups.add("eval books", eval_books, "loss by position in long books, and whether distant text helps")
    _add_common(parser)
    parser.add_argument("--window", type=count, help="tokens in the rolling window (default: the training length)")
    add_max_length(parser)

    parser = groups.add("eval loss", eval_loss, "bits per byte on held-out text, and the share of keys alive")
    _add_common(parser)
    parser.add_argument("--window", type=count, help="tokens (default: the model's training length)")


def count(text: str) -> int:
    """A positive number, such as 16384 or 16K."""
    number = int(text.upper().removesuffix("K")) * (1024 if text.upper().endswith("K") else 1)
    if not 1 <= number <= 2**24:
        raise ArgumentTypeError(f"must be between 1 and {2**24}; got {text}")
    return number


def check_trials(trials: int) -> None:
    if trials > MOST_TRIALS:
        raise InputError(f"--trials can be at most {MOST_TRIALS}; got {trials}")


def add_lengths(parser: ArgumentParser) -> None:
    summary = "of the needle's prompts (default: 1/8, 1, 2, 4 and 8 training lengths)"
    parser.add_argument("--lengths", type=count, nargs="+", metavar="TOKENS", help=summary)


def add_max_length(parser: ArgumentParser) -> None:
    parser.add_argument("--max-length", type=count, metavar="TOKENS", help="to read of a book (default: all of it)")


def _add_common(parser: ArgumentParser, needs_data: bool = True) -> None:
    parser.add_argument("--model", action="append", metavar="SOURCE", help="may repeat (default: selective)")
    parser.add_argument(
        "--data", type=Path, nargs="+", required=needs_data, metavar="PATH", help="held-out text, as for `train lm`"
    )
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="also write the results there, as JSON and a plot")
    add_device(parser)
    add_tokenizer(parser)


def eval_needle(args: Namespace) -> None:
    from heedful.training.evals import needle, plots, tables

    settings = args.settings or (SETTINGS if args.data else ["filler"])
    if not args.data and set(settings) != {"filler"}:
        raise InputError("the natural and distractors settings need --data")
    check_trials(args.trials)
    options = {"lengths": args.lengths, "settings": settings, "trials": args.trials, "fact": args.fact}
    _compare(args, "needle", needle.measure, options, tables.needle_table, plots.needle_plot)


def eval_books(args: Namespace) -> None:
    from heedful.training.evals import books, plots, tables

    options = {"window": args.window, "max_length": args.max_length}
    _compare(args, "books", books.measure, options, tables.books_table, plots.books_plot)


def eval_loss(args: Namespace) -> None:
    from heedful.training.evals import loss, plots, tables

    options = {"window": args.window, "served_length": MAX_CONTEXT}
    _compare(args, "loss", loss.measure, options, tables.loss_table, plots.loss_plot)


def _compare(
    args: Namespace,
    name: str,
    measure: Callable[..., "Config"],
    options: dict[str, Any],
    table: Callable[..., str],
    plot: Callable[..., Any],
) -> None:
    """Measure each model. If one fails or is interrupted, those before it are still reported."""
    from heedful.loading import DEFAULT
    from heedful.model.lm import LanguageModel
    from heedful.training.evals import drawing, tables
    from heedful.training.evals.reader import Reader
    from heedful.training.evals.texts import Texts
    from heedful.training.lm.corpus import read_documents

    texts = Texts(read_documents(args.data) if args.data else [])
    models = {source: load_model(source, args, LanguageModel) for source in args.model or [DEFAULT]}
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Config] = {}
    try:
        for source in list(models):
            results[source] = measure(Reader(models.pop(source)), texts, **options)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    finally:
        if results:
            print(table(results), flush=True)
        if results and args.out:
            tables.write_json(
                args.out / f"{name}.json", {source: found.model_dump() for source, found in results.items()}
            )
            drawing.save(plot(results), args.out / f"{name}.png")
