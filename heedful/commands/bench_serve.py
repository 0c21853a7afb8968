"""`heedful bench serve`."""

from argparse import Namespace
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device


def register(groups: Groups) -> None:
    parser = groups.add("bench serve", run, "time streams from a real server: the first token, and tokens per second")
    parser.add_argument("--text", type=Path, required=True, help="a long text file, or a folder or archive of books")
    parser.add_argument("--model", action="append", help="as for serve; may repeat (default: selective, dilution)")
    parser.add_argument(
        "--lengths", type=int, nargs="+", default=[1024, 16384], help="of prompts (default: 1024 16384)"
    )
    parser.add_argument("--new-tokens", type=int, default=256, help="in each stream (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=3, help="passages behind each median (default: %(default)s)")
    parser.add_argument(
        "--clients", type=int, default=0, help="also time this many streams at once, at the first length"
    )
    parser.add_argument("--beside", type=int, default=0, help="also time a stream's gaps beside a prompt this long")
    parser.add_argument("--no-evict", action="store_true", help="keep dead selective keys in the cache")
    add_device(parser)


def run(args: Namespace) -> None:
    from heedful.bench.serve import report, report_gap, report_load
    from heedful.bench.server import device_options, model_options, running_server
    from heedful.training.lm.corpus import read_documents

    if min(*args.lengths, args.new_tokens) < 2 or args.runs < 1:
        raise InputError("--lengths and --new-tokens must be at least 2, and --runs at least 1")
    books = read_documents([args.text])
    options = [*model_options(args), *device_options(args), *["--no-evict"] * args.no_evict]
    options.append("--no-reuse")  # passages are sent again
    context = max(*args.lengths, args.beside) + 4 * args.new_tokens + 64  # a cut passage may take a few more tokens
    with running_server([*options, f"--max-context={context}"]) as client:
        report(client, books, args.lengths, args.new_tokens, args.runs)
        if args.clients > 0:
            report_load(client, books, args.clients, args.lengths[0], [args.new_tokens, 4 * args.new_tokens])
        if args.beside > 1:
            report_gap(client, books, args.beside)
