"""Server-sent events, in the one spelling that every client reads."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from heedful.serve.routes.wire import to_json, while_connected

PING = ": ping\n\n"  # a comment, which keeps proxies and clients from giving up
PING_AFTER = 5.0  # seconds of silence
WRITE_EVERY = 0.0005  # seconds


def pause(streams: int) -> float:
    """Seconds between one stream's writes, so that together they take a bounded share of the interpreter."""
    return WRITE_EVERY * streams if streams > 4 else 0


def event(content: Any) -> str:
    return f"data: {to_json(content)}\n\n"


class EventStream(StreamingResponse):
    """Calls `stop` however the stream ends, even if the client hangs up while there is nothing to send."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[str, None], stop: Callable[[], None]) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._stop = stop

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientDisconnect, OSError):
                await while_connected(Request(scope, receive), self.stream_response(send))
        finally:
            self._stop()
