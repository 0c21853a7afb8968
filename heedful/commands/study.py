"""`heedful study`."""

from argparse import Namespace
from pathlib import Path

from heedful.commands.eval import add_lengths, add_max_length
from heedful.commands.lm import named_tokenizer
from heedful.model.errors import InputError
from heedful.options import Groups, add_device
from heedful.serve.engine.limits import MAX_CONTEXT
from heedful.training.study.plan import RUNS


def register(groups: Groups) -> None:
    parser = groups.add("study", study, "train and compare selective, dilution and softmax models on a corpus")
    parser.add_argument("--data", type=Path, nargs="+", metavar="PATH", help="text to train on, as for `train lm`")
    parser.add_argument("--valid", type=Path, nargs="+", metavar="PATH", help="default: the last 2%% of --data")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="a study found there resumes")
    parser.add_argument("--runs", choices=RUNS, nargs="+", metavar="RUN", help=f"default: all of {' '.join(RUNS)}")
    parser.add_argument("--report-only", action="store_true", help="only draw the report on the runs that are done")
    parser.add_argument("--preset", choices=["small", "tiny", "209m"], default="small", help="default: %(default)s")
    parser.add_argument(
        "--set", action="append", default=[], metavar="FIELD=VALUE", help="override a field in every run; may repeat"
    )
    parser.add_argument("--tokenizer", metavar="SOURCE", help="as for `train lm` (default: learn one)")
    add_lengths(parser)
    add_max_length(parser)
    add_device(parser, dtype=False)


def study(args: Namespace) -> None:
    from heedful.training.study.report import write_report

    if not args.report_only:
        _carry_out(args)
    print(write_report(args.out), end="")


def _carry_out(args: Namespace) -> None:
    from heedful.model.devices import pick_device
    from heedful.training.study.run import Study

    if not args.data:
        raise InputError("--data is needed, unless you ask for --report-only")
    Study(
        data=args.data,
        valid=args.valid,
        out=args.out,
        device=pick_device(args.device),
        preset=args.preset,
        overrides=args.set,
        tokenizer=named_tokenizer(args.tokenizer) if args.tokenizer else None,
        lengths=args.lengths,
        max_length=args.max_length,
        served_length=MAX_CONTEXT,
    ).carry_out(list(dict.fromkeys(args.runs or RUNS)))
