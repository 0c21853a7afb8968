"""The server as a process: how it runs, and how it stops."""

import asyncio
import gc
import socket
import sys

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from heedful.serve.routes.wire import cut_short

SWITCH_INTERVAL = 0.0005  # seconds for which another thread may keep an engine from the interpreter; Python's is 0.005
KEEP_ALIVE = 75  # seconds; longer than clients and proxies keep an idle connection, or they might use a closed one
LAST_WORDS = 2  # seconds in which clients can take the errors that end their requests


class Connection(H11Protocol):
    """Closed unless each request's headers come within KEEP_ALIVE. uvicorn's own timer stops at any byte."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait = self._expect_headers()

    def on_response_complete(self) -> None:
        self._wait.cancel()
        self._wait = self._expect_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._wait.cancel()
        super().connection_lost(exc)

    def _expect_headers(self) -> asyncio.TimerHandle:
        def close_if_idle() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        return self.loop.call_later(KEEP_ALIVE, close_if_idle)


class Server(uvicorn.Server):
    """Told to stop, it takes no more connections, and gives running requests `drain` seconds to end."""

    def __init__(self, app: FastAPI, drain: float) -> None:
        # The loop and the parser are named, or uvicorn would use whichever are installed. h11 bounds headers.
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http=Connection,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE,
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=int(drain) + 1 + LAST_WORDS,
        )
        super().__init__(config)
        self._app, self._drain = app, drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain, cut_short, self._app)
        await super().shutdown(sockets)


def favour_engines() -> None:
    """Tune the interpreter for streaming, once the models are loaded."""
    gc.freeze()  # or each full collection would walk all of PyTorch, and stop every stream meanwhile
    sys.setswitchinterval(SWITCH_INTERVAL)
