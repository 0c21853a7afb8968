"""Gives each request an id, a line in the log, and a place in the metrics. None of them holds a client's text."""

import logging
import re
import secrets
import sys
import time
from contextvars import ContextVar
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from heedful.serve.metrics import Metrics

POLLED = {"/health", "/ping", "/metrics"}  # logged only at the debug level, while they succeed

request_id: ContextVar[str] = ContextVar("request_id", default="-")
access_log = logging.getLogger("heedful.access")


class Tracing:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        name = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else secrets.token_hex(8)
        before, start, status = request_id.set(name), time.monotonic(), 500

        async def labelled(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", name.encode())]
            await send(message)

        try:
            await self._app(scope, receive, labelled)
        finally:
            seconds = time.monotonic() - start
            route = getattr(scope.get("route"), "path", "other")  # never the address: /translate takes a query string
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            self._metrics.answered(method, route, status, seconds)
            level = logging.DEBUG if route in POLLED and status == 200 else logging.INFO
            access_log.log(level, "%s %s %d %.1f ms", method, route, status, 1000 * seconds)
            request_id.reset(before)


def start_logging(level: str) -> None:
    """Requests go to standard output and all else to standard error, each line with its request's id."""
    for name, stream in [("heedful", sys.stderr), ("uvicorn", sys.stderr), (access_log.name, sys.stdout)]:
        handler, logger = logging.StreamHandler(stream), logging.getLogger(name)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [%(request_id)s] %(message)s"))
        handler.addFilter(_add_request_id)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level.upper())


def _add_request_id(record: logging.LogRecord) -> bool:
    record.request_id = request_id.get()
    return True
