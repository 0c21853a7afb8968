"""Starts or joins a Ray cluster, and shares it out.

Left alone, Ray listens on every interface, takes code from anyone who connects, reports its use, and asks the clouds'
metadata addresses where it runs. Settings end most of that. The two patches here end the rest, and they are why
pyproject.toml allows only one release of Ray.
"""

import contextlib
import logging
import os
import secrets
from argparse import Namespace
from collections.abc import Iterator
from unittest import mock

from heedful.model.errors import InputError
from heedful.serve.addresses import authority


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Join the cluster at `address`, or start a private one. Ray reads its settings on import, so call this first."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or most requests' lines would be dropped as repeats
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this means loopback only
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    try:
        if address:
            ray.init(address, logging_level=logging.WARNING)
        else:
            # With no dashboard and no reports, this server still starts, and only to query the metadata addresses.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"can't {f'join Ray at {address}' if address else 'start Ray'}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def confine_replica() -> None:
    """A replica is about to open a gRPC port on every interface. Keep that to its node's own address."""
    import ray
    from ray._common.tls_utils import add_port_to_grpc_server

    address = authority(ray.util.get_node_ip_address(), 0)
    target = "ray.serve._private.replica.add_port_to_grpc_server"
    mock.patch(target, lambda server, _: add_port_to_grpc_server(server, address)).start()


def share(args: Namespace) -> dict[str, float]:
    """What each replica reserves. Ray would wait for ever for what a private cluster lacks, so that is refused."""
    import ray

    has, private = ray.cluster_resources(), args.ray_address is None
    needs = {"CPU": args.replica_cpus, "GPU": args.replica_gpus}
    if needs["CPU"] is None:
        needs["CPU"] = has["CPU"] // args.replicas if private else 1
    if needs["GPU"] is None:
        needs["GPU"] = int(args.device == "cuda" or (args.device is None and "GPU" in has))
    for kind, each in needs.items():
        count = int(has.get(kind, 0))
        if private and each and args.replicas > (count * int(1 / each) if each < 1 else count // each):
            raise InputError(
                f"{args.replicas} replicas with {each:g} {kind} each don't fit this host, which has {count};"
                f" see --replica-{kind.lower()}s and --device"
            )
    return {"num_cpus": needs["CPU"], "num_gpus": needs["GPU"]}
