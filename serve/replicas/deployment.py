"""The application as a Ray Serve deployment."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import ray
from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve

from heedful.model.errors import InputError
from heedful.serve.process import LAST_WORDS
from heedful.serve.replicas.cluster import confine_replica
from heedful.serve.routes.wire import cut_short

NAME = "heedful"
MAX_REQUESTS = 4096  # in one replica: so many that the engines' own queues decide when to answer 429
CHECK_EVERY = 2.0  # seconds between health checks
PATIENCE = 3.0  # seconds for which a call to all replicas waits for a slow one

Scrape = tuple[str, Iterable[Metric]]  # a replica's id and its metrics


class Replica:
    """One copy of the application, with its own models, caches and guards."""

    def __init__(self, build: Callable[[], FastAPI]) -> None:
        confine_replica()
        self._app = build()
        self._collect, self._app.state.collect = self._app.state.collect, _collect_all

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        """Ray replaces a replica in which this keeps failing."""
        if not all(engine.alive for engine in self._app.state.engines.values()):
            raise RuntimeError("an engine has died")

    async def drain(self, seconds: float) -> None:
        """Ray would only break the connections that outlast the limit. This ends them with an error."""
        asyncio.get_running_loop().call_later(seconds, cut_short, self._app)

    async def scrape(self) -> Scrape:
        return serve.get_replica_context().replica_id.unique_id, list(await self._collect())


async def _collect_all() -> Iterable[Metric]:
    """A scrape reaches one replica, which answers for all that are alive. Otherwise counters would jump about."""
    asked = serve.get_deployment_handle(Replica.__name__, NAME).broadcast("scrape")
    answers = await asked.results_async(timeout_s=PATIENCE, return_exceptions=True)
    return merged(answer for answer in answers if not isinstance(answer, BaseException))


def merged(scrapes: Iterable[Scrape]) -> Iterable[Metric]:
    """Each metric once, with every replica's samples, told apart by the label `replica`."""
    metrics: dict[str, Metric] = {}
    for replica, scraped in scrapes:
        for metric in scraped:
            whole = metrics.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
            whole.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in metric.samples]
    return metrics.values()


@contextlib.contextmanager
def deployed(
    build: Callable[[], FastAPI], replicas: int, share: Mapping[str, float], host: str, port: int, drain: float
) -> Iterator[None]:
    """Enters once every replica is warm. On leaving, running requests get `drain` seconds to end."""
    trial = ray.remote(max_calls=1, num_cpus=share["num_cpus"], num_gpus=share["num_gpus"])(_fault)
    if fault := ray.get(trial.remote(build)):
        raise InputError(fault)
    logs = {"log_level": "WARNING", "enable_access_log": False}  # Ray's would hold query strings, and so users' text
    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=replicas,
        ray_actor_options=dict(share),
        max_ongoing_requests=MAX_REQUESTS,
        health_check_period_s=CHECK_EVERY,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=drain + LAST_WORDS,
        logging_config=logs,
    )
    serve.start(http_options={"host": host, "port": port}, logging_config=logs)
    try:
        handle = serve.run(deployment.bind(build), name=NAME)
        yield
        with contextlib.suppress(TimeoutError):
            handle.broadcast("drain", drain).results(timeout_s=PATIENCE, return_exceptions=True)
    finally:
        serve.delete(NAME)
        if not serve.status().applications:  # or a cluster that lives on would keep the port
            serve.shutdown()


def _fault(build: Callable[[], FastAPI]) -> str | None:
    """What is wrong with the options or the models. From a replica, that would come as pages of tracebacks."""
    try:
        build()
    except (InputError, OSError) as error:
        return str(error)
    return None
