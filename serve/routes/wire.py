"""What all routes share: errors in their family's format, and noticing a client that hangs up."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from heedful.model.errors import InputError, describe
from heedful.serve.errors import GenerationError, OverloadedError, UnavailableError

T = TypeVar("T")
log = logging.getLogger("heedful")
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def to_json(content: Any) -> str:
    """ASCII only: some clients split lines at U+2028, or guess another charset."""
    return _ENCODER.encode(content)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


class TgiRoute(APIRoute):
    """A route that fails with TGI's error body. Other families override `invalid` and `error_body`."""

    invalid = 422

    @staticmethod
    def error_body(status: int, message: str) -> dict[str, Any]:
        kind = "validation" if status < 500 else "incomplete_generation"
        return {"error": message, "error_type": {424: "generation", 429: "overloaded"}.get(status, kind)}

    @classmethod
    def explain(cls, error: Exception) -> tuple[int, str]:
        match error:
            case RequestValidationError():
                return cls.invalid, describe(_in_words(problem) for problem in error.errors())
            case InputError():
                return cls.invalid, str(error)
            case HTTPException():
                return cls.invalid if error.status_code == 400 else error.status_code, error.detail
            case OverloadedError():
                return 429, str(error)
            case GenerationError():
                return 424, str(error)
            case UnavailableError():
                return 503, str(error)
            case ClientDisconnect():
                return 499, "the client hung up"
        log.error("a request failed", exc_info=error)
        return 500, "the request failed inside the server; its log has the cause"

    @classmethod
    def error_response(cls, error: Exception) -> Response:
        status, message = cls.explain(error)
        return json_response(cls.error_body(status, message), status)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                return await handle(request)
            except Exception as error:
                return self.error_response(error)

        return guarded


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the client hangs up first. The body must have been read."""
    task, hangup = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((task, hangup), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hangup.cancel()


def _in_words(problem: dict[str, Any]) -> dict[str, Any]:
    if problem["type"] == "json_invalid":
        return {"loc": ["body"], "msg": f"not valid JSON at character {problem['loc'][1]}: {problem['ctx']['error']}"}
    if isinstance(problem.get("input"), bytes):
        return {"loc": ["body"], "msg": "expected JSON, sent with Content-Type: application/json"}
    return problem | {"loc": problem["loc"][1:] or problem["loc"]}
