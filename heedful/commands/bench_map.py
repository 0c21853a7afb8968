"""`heedful bench map`."""

from argparse import Namespace
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device


def register(groups: Groups) -> None:
    parser = groups.add("bench map", run, "time maps and zooms from a real server, beside the same input's prefill")
    parser.add_argument("--text", type=Path, required=True, help="a long text file, or an archive of books")
    parser.add_argument("--model", action="append", help="as for serve; may repeat (default: selective, dilution)")
    parser.add_argument("--length", type=int, default=16384, help="in tokens (default: %(default)s)")
    add_device(parser)


def run(args: Namespace) -> None:
    from heedful.bench.maps import report
    from heedful.bench.server import device_options, model_options, running_server
    from heedful.training.lm.corpus import read_documents

    if args.length < 64:
        raise InputError("--length must be at least 64")
    text = "\n\n".join(read_documents([args.text]))
    with running_server([*model_options(args), *device_options(args), f"--max-context={args.length + 128}"]) as client:
        report(client, text, args.length)
