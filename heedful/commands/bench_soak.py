"""`heedful bench soak`."""

import sys
from argparse import Namespace

from heedful.model.errors import InputError
from heedful.options import Groups, add_device


def register(groups: Groups) -> None:
    parser = groups.add("bench soak", run, "load a real server on mixed routes, and check its answers and memory")
    parser.add_argument("--minutes", type=float, default=20, help="under load (default: %(default)s)")
    parser.add_argument("--clients", type=int, default=256, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=8, help="of 18 different requests (default: %(default)s)")
    parser.add_argument(
        "--cache-gib", type=float, default=0.5, help="small, so that the pools run full (default: %(default)s)"
    )
    add_device(parser)


def run(args: Namespace) -> None:
    from heedful.bench.server import device_options, running_server
    from heedful.bench.soak.cases import make_cases
    from heedful.bench.soak.run import soak

    if not (0 < args.minutes <= 1440 and 1 <= args.clients <= 1024 and args.rounds >= 1):
        raise InputError(
            "--minutes must be above 0 and at most 1440, --clients from 1 to 1024, and --rounds at least 1"
        )
    with running_server([*device_options(args), f"--cache-gib={args.cache_gib}"]) as client:
        info = client.get("/info").json()
        print(f"{args.clients} clients for {args.minutes:g} minutes on {info['device']}, {info['dtype']}", flush=True)
        figures = soak(client, make_cases(args.rounds), args.clients, 60 * args.minutes)
    print(*figures, sep="\n")
    if missed := [figure.name for figure in figures if not figure.met]:
        sys.exit(f"heedful: the soak missed: {'; '.join(missed)}")
