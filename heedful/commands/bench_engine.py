"""`heedful bench engine`."""

from argparse import Namespace
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, load_model

PARTS = ["rates", "eviction", "209m", "prefill", "reuse"]


def register(groups: Groups) -> None:
    parser = groups.add("bench engine", run, "time prefill and batched decoding, and what eviction and reuse gain")
    parser.add_argument(
        "--text", type=Path, help="for rates and eviction: a long text, or a folder or archive of books"
    )
    parser.add_argument("--model", action="append", help="may repeat (default: selective, dilution)")
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, help="default: rates on a CPU, and the others, which need one, on a GPU"
    )
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 16384], help="for rates (default: 1024 16384)")
    parser.add_argument("--seconds", type=float, default=1.5, help="behind each decode rate (default: %(default)s)")
    add_device(parser)


def run(args: Namespace) -> None:
    from heedful.bench import engine, large
    from heedful.model.lm import LanguageModel
    from heedful.training.lm.corpus import read_documents

    if min(args.lengths) < 2 or not 0 < args.seconds < 60:
        raise InputError("--lengths must be at least 2, and --seconds between 0 and 60")
    models = {source: load_model(source, args, LanguageModel) for source in args.model or ("selective", "dilution")}
    first = next(iter(models.values()))
    parts = args.parts or (PARTS[1:] if first.device.type == "cuda" else PARTS[:1])
    if first.device.type != "cuda" and parts != ["rates"]:
        raise InputError(f"--parts {', '.join(PARTS[1:])} need a GPU")
    if not args.text and {"rates", "eviction"} & {*parts}:
        raise InputError("--parts rates and eviction need --text")
    texts = read_documents([args.text]) if args.text else []
    if "rates" in parts:
        engine.report_rates(models, texts, args.lengths, args.seconds)
    if "eviction" in parts:
        engine.report_eviction(first, texts)
    for part, report in ("209m", large.report_steps), ("prefill", large.report_prefill), ("reuse", large.report_reuse):
        if part in parts:
            report(first.device, first.dtype)
