"""Refuses an oversized request body on any route, without holding it."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY = 64 * 2**20  # bytes; room for a bag of photos in base64


class BodyLimit:
    """The refusal is raised where a route reads the body, so it comes out in that route's error format."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        declared, received = int(Headers(scope=scope).get("content-length", 0)), 0

        async def limited() -> Message:
            nonlocal received
            if declared <= MAX_BODY:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= MAX_BODY:
                    return message
            raise HTTPException(413, f"body: the limit is {MAX_BODY:,} bytes")

        return await self._app(scope, limited, send)
