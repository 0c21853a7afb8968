"""`heedful serve`."""

import functools
import signal
import socket
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from heedful.environment import Repeatable, read_environment
from heedful.model.errors import InputError
from heedful.options import Groups, add_device, add_tokenizer, load_model
from heedful.serve.addresses import authority
from heedful.serve.engine.limits import MAX_CONTEXT, MAX_QUEUE
from heedful.serve.replicas import command as replicas

if TYPE_CHECKING:
    from fastapi import FastAPI

    from heedful.model.base import Model
    from heedful.serve.access import Access


def register(groups: Groups) -> None:
    add_options(groups.add("serve", run, "serve models over HTTP"))


def add_options(parser: ArgumentParser) -> None:
    parser.epilog = "Each option can come from the environment, as in HEEDFUL_MAX_QUEUE=8 or HEEDFUL_MODEL=a,b."
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    parser.add_argument(
        "--model",
        action=Repeatable,
        metavar="[NAME=]SOURCE",
        help="a shipped name, a folder or a hub id; may repeat, and the first is the default (default: all shipped)",
    )
    add_tokenizer(parser)
    add_device(parser)
    parser.add_argument(
        "--max-context", type=int, default=MAX_CONTEXT, help="tokens in a prompt and its output (default: %(default)s)"
    )
    parser.add_argument(
        "--cache-gib",
        type=float,
        help="for all models' caches together (default: about 4 each, or half of a GPU's free memory)",
    )
    parser.add_argument(
        "--max-queue",
        type=int,
        default=MAX_QUEUE,
        help="a model's waiting requests before a 429 (default: %(default)s)",
    )
    parser.add_argument("--no-evict", action="store_true", help="keep dead selective keys in the cache")
    parser.add_argument("--no-reuse", action="store_true", help="read every prompt afresh, even one seen before")
    parser.add_argument(
        "--api-key", metavar="KEY", help="require this bearer token; HEEDFUL_API_KEY keeps it out of ps"
    )
    parser.add_argument(
        "--allow-origin",
        action=Repeatable,
        metavar="ORIGIN",
        help="let the web pages of an origin, such as https://example.org, call the server; may repeat; * is all",
    )
    parser.add_argument(
        "--drain-seconds",
        type=float,
        default=30,
        help="how long running requests may go on after SIGTERM or Ctrl-C (default: %(default)s)",
    )
    parser.add_argument(
        "--log-level", choices=["debug", "info", "warning", "error"], default="info", help="default: %(default)s"
    )
    replicas.add_options(parser)
    read_environment(parser)


def run(args: Namespace) -> None:
    if args.max_queue < 0:
        raise InputError(f"--max-queue must be at least 0; got {args.max_queue}")
    if not 0 <= args.drain_seconds <= 86_400:
        raise InputError(f"--drain-seconds must lie between 0 and 86400; got {args.drain_seconds:g}")
    access = _access(args)
    with listen(args.host, args.port) as listener:  # first, so that a busy port is reported at once
        port = listener.getsockname()[1]
        if replicas.wanted(args):
            listener.close()
            return replicas.run(args, functools.partial(build_app, args), port)
        before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while loading, and again once drained
        try:
            from heedful.serve.process import Server

            app = build_app(args)
            if not (access.local or access.api_key):
                print(f"heedful: with no --api-key, anybody who can reach {args.host} can use it", file=sys.stderr)
            print(f"Serving {', '.join(app.state.models)} at http://{authority(args.host, port)}", flush=True)
            return Server(app, args.drain_seconds).run([listener])
        finally:
            signal.signal(signal.SIGTERM, before)


def build_app(args: Namespace) -> "FastAPI":
    """Load the models, and ready this process to serve them."""
    from heedful.loading import shipped
    from heedful.serve.app import create_app
    from heedful.serve.process import favour_engines
    from heedful.serve.tracing import start_logging

    app = create_app(
        {name: _load(source, args) for name, source in _sources(args.model or shipped()).items()},
        max_context=args.max_context,
        cache_gib=args.cache_gib,
        max_queue=args.max_queue,
        evict=not args.no_evict,
        reuse=not args.no_reuse,
        access=_access(args),
    )
    start_logging(args.log_level)
    favour_engines()
    return app


def listen(host: str, port: int) -> socket.socket:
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


def _access(args: Namespace) -> "Access":
    from heedful.serve.access import Access

    return Access(args.api_key, args.allow_origin or (), args.host)


def _load(source: str, args: Namespace) -> "Model":
    """--tokenizer and --bos pass by the shipped models that are not language models."""
    from heedful.loading import shipped
    from heedful.model.base import Model

    if source in shipped() and source not in shipped("language model"):
        args = Namespace(device=args.device, dtype=args.dtype)
    return load_model(source, args, Model)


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
