"""The application as a Ray Serve deployment."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve

from heedful.model.errors import InputError
from heedful.serve.replicas.cluster import confine_replica

NAME = "heedful"
MAX_REQUESTS = 4096  # in one replica: so many that the engines' own queues decide when to answer 429
CHECK_EVERY = 2.0  # seconds between health checks
SCRAPE_PATIENCE = 3.0  # seconds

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

    async def scrape(self) -> Scrape:
        return serve.get_replica_context().replica_id.unique_id, list(await self._collect())


async def _collect_all() -> Iterable[Metric]:
    """A scrape reaches one replica, which answers for all that are alive. Otherwise counters would jump about."""
    asked = serve.get_deployment_handle(Replica.__name__, NAME).broadcast("scrape")
    answers = await asked.results_async(timeout_s=SCRAPE_PATIENCE, return_exceptions=True)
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
    logs = {"log_level": "WARNING", "enable_access_log": False}  # Ray's would hold query strings, and so users' text
    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=replicas,
        ray_actor_options=dict(share),
        max_ongoing_requests=MAX_REQUESTS,
        max_constructor_retry_count=1,
        health_check_period_s=CHECK_EVERY,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=drain,
        logging_config=logs,
    )
    serve.start(http_options={"host": host, "port": port}, logging_config=logs)
    try:
        try:
            serve.run(deployment.bind(build), name=NAME)
        except RuntimeError as error:  # a replica's traceback, as text
            if causes := re.findall(r"\bInputError: (.+)", str(error)):
                raise InputError(causes[-1]) from None
            raise
        yield
    finally:
        serve.delete(NAME)
