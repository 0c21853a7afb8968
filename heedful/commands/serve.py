"""`heedful serve`."""

import gc
import socket
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from heedful.model.errors import InputError
from heedful.options import Groups, add_device, load_model
from heedful.serve.engine.limits import MAX_CONTEXT, MAX_QUEUE

SWITCH_INTERVAL = 0.0005  # seconds for which another thread may keep an engine from the interpreter; Python's is 0.005


def register(groups: Groups) -> None:
    parser = groups.add("serve", run, "serve models over HTTP")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    parser.add_argument(
        "--model",
        action="append",
        metavar="[NAME=]SOURCE",
        help="a shipped name, a folder or a hub id; may repeat, and the first is the default (default: all shipped)",
    )
    add_device(parser)
    parser.add_argument(
        "--max-context", type=int, default=MAX_CONTEXT, help="tokens in a prompt and its output (default: %(default)s)"
    )
    parser.add_argument(
        "--cache-gib",
        type=float,
        help="for all models' caches together (default: 4 each, or half of a GPU's free memory)",
    )
    parser.add_argument(
        "--max-queue",
        type=int,
        default=MAX_QUEUE,
        help="a model's waiting requests before a 429 (default: %(default)s)",
    )
    parser.add_argument("--no-evict", action="store_true", help="keep dead selective keys in the cache")


def run(args: Namespace) -> None:
    if args.max_queue < 0:
        raise InputError(f"--max-queue must be at least 0; got {args.max_queue}")
    with _listen(args.host, args.port) as listener:  # first, so that a busy port is reported at once
        import uvicorn

        from heedful.loading import shipped
        from heedful.model.base import Model
        from heedful.serve.app import create_app

        models = {name: load_model(source, args, Model) for name, source in _sources(args.model or shipped()).items()}
        app = create_app(
            models,
            max_context=args.max_context,
            cache_gib=args.cache_gib,
            max_queue=args.max_queue,
            evict=not args.no_evict,
        )
        host = f"[{args.host}]" if ":" in args.host else args.host
        print(f"Serving {', '.join(models)} at http://{host}:{listener.getsockname()[1]}", flush=True)
        gc.freeze()  # or each full collection would walk all of PyTorch, and stop every stream meanwhile
        sys.setswitchinterval(SWITCH_INTERVAL)
        uvicorn.Server(uvicorn.Config(app)).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise InputError(f"--port must lie between 0 and 65535; got {port}")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 if the name has it
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(error).partition(" (while")[0].rpartition("] ")[2]
        raise InputError(f"can't listen on {host} port {port}: {cause}; choose another --port or --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token could wait 40 ms for the next
    return listener


def _sources(specs: Sequence[str]) -> dict[str, str]:
    """By name. A folder such as runs/rate=0.1 is not split."""
    sources = {}
    for spec in specs:
        name, source = spec.split("=", 1) if "=" in spec and not Path(spec).is_dir() else (spec, spec)
        if not name or not source:
            raise InputError(f"--model: expected SOURCE or NAME=SOURCE; got {spec!r}")
        if name in sources:
            raise InputError(f"--model: two models are named {name}; tell them apart with NAME=SOURCE")
        sources[name] = source
    return sources
