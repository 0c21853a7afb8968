"""The options of `heedful serve` that ask for replicas, and running them until a signal."""

import contextlib
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from heedful.model.errors import InputError
from heedful.serve.addresses import authority

if TYPE_CHECKING:
    from fastapi import FastAPI


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--replicas", type=int, help="serve this many copies on Ray Serve (needs the replicas extra)")
    parser.add_argument("--ray-address", help="a Ray cluster for the replicas (default: a private one, on loopback)")
    parser.add_argument(
        "--replica-gpus", type=float, help="1, or a share such as 0.5 (default: 1 if the cluster has GPUs)"
    )
    parser.add_argument(
        "--replica-cpus", type=int, help="cores for each (default: an equal share of this host's, or 1 on a cluster)"
    )


def wanted(args: Namespace) -> bool:
    """Whether the options ask for replicas. Those that make no sense together are refused."""
    if args.replicas is None:
        for name in "ray_address", "replica_gpus", "replica_cpus":
            if getattr(args, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} needs --replicas")
        return False
    if args.replicas < 1:
        raise InputError(f"--replicas must be at least 1; got {args.replicas}")
    if args.replica_gpus is not None and not 0.01 <= args.replica_gpus <= 1:
        raise InputError(f"--replica-gpus must lie between 0.01 and 1; got {args.replica_gpus}")
    if args.replica_cpus is not None and args.replica_cpus < 0:
        raise InputError(f"--replica-cpus must be at least 0; got {args.replica_cpus}")
    if args.device not in (None, "cpu", "cuda"):
        raise InputError(f"with --replicas, Ray hands out the GPUs, so --device is cpu or cuda; got {args.device}")
    if args.replica_gpus and args.device == "cpu":
        raise InputError("--replica-gpus doesn't go with --device cpu")
    if (args.replica_gpus or 1) < 1 and args.cache_gib is None:
        raise InputError("replicas that share a GPU need --cache-gib, or each would take half of what is free")
    if not find_spec("ray"):
        raise InputError('--replicas needs Ray Serve: in heedful\'s folder, run pip install ".[replicas]"')
    return True


def run(args: Namespace, build: Callable[[], "FastAPI"], port: int) -> None:
    """Serve until SIGTERM or Ctrl-C, then drain. Each replica calls `build`, and `port` is known to be free."""
    from heedful.serve.replicas.cluster import connected, share

    with connected(args.ray_address):
        from heedful.serve.replicas.deployment import deployed

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's, which ends at once
        with deployed(build, args.replicas, share(args), args.host, port, args.drain_seconds):
            print(f"Serving {args.replicas} replicas at http://{authority(args.host, port)}", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                while True:
                    signal.pause()
