"""`heedful bench train`."""

from argparse import Namespace
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device


def register(groups: Groups) -> None:
    parser = groups.add("bench train", run, "time training steps beside softmax with RoPE on cuDNN")
    parser.add_argument("--text", type=Path, required=True, help="books to draw the batches from")
    parser.add_argument("--case", nargs="+", metavar="NAME", help="such as small or 209m-dilution (default: all)")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="in every case; may repeat")
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="write each case's time by kernel here")
    add_device(parser, dtype=False)


def run(args: Namespace) -> None:
    from heedful.bench.train import CASES, Bench
    from heedful.model.devices import pick_device

    known = [*dict.fromkeys(case.preset for case in CASES.values()), *CASES]
    if unknown := [name for name in args.case or () if name not in known]:
        raise InputError(f"there is no case named {unknown[0]!r}; choose from {', '.join(known)}")
    names = [name for name, case in CASES.items() if not args.case or {name, case.preset} & set(args.case)]
    if args.profile:
        args.profile.mkdir(parents=True, exist_ok=True)
    Bench(args.text, args.set, pick_device(args.device), args.profile).report(names)
