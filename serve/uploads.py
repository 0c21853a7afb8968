"""Limits on the bodies of all requests together, and on how slowly one may arrive."""

import asyncio
import time

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_HELD = 512 * 2**20  # bytes in the bodies of all unfinished requests
SMALL = 2**16  # bytes in a body that is let in however much the others hold
PATIENCE = 30.0  # seconds by which a body may fall behind
SLOWEST = 2**13  # bytes a second


class Uploads:
    """A body counts from its arrival to the end of its answer, since what was parsed from it lives as long.

    A refusal is raised in the route that reads the body, which gives it its family's format.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._held = app, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        size, arriving, credit = 0, True, PATIENCE

        async def limited() -> Message:
            nonlocal size, arriving, credit
            if not arriving:  # all that can still come is a hang-up
                return await receive()
            start, message = time.monotonic(), await _within(credit, receive)
            added, arriving = len(message.get("body", b"")), message.get("more_body", False)
            credit = min(PATIENCE, credit - (time.monotonic() - start) + added / SLOWEST)
            size, self._held = size + added, self._held + added
            if size > SMALL and self._held > MAX_HELD:
                raise HTTPException(429, f"body: all requests together may hold {MAX_HELD:,} bytes; try again later")
            return message

        try:
            await self._app(scope, limited, send)
        finally:
            self._held -= size


async def _within(seconds: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout(seconds):
            return await receive()
    except TimeoutError:
        message = f"body: it fell {PATIENCE:g} seconds behind the slowest pace allowed, {SLOWEST:,} bytes a second"
        raise HTTPException(408, message, {"Connection": "close"}) from None
