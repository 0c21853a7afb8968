"""What all routes share: the guards, errors in their family's format, and noticing a client that hangs up."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from heedful.model.errors import InputError, describe
from heedful.serve.access import Access
from heedful.serve.errors import GenerationError, OverloadedError, UnavailableError
from heedful.serve.routes.answers import Json, json_response
from heedful.serve.routes.body import LimitedRequest
from heedful.serve.routes.lanes import TOKENS

T = TypeVar("T")
log = logging.getLogger("heedful")


class TgiRoute(APIRoute):
    """A guarded route that fails with TGI's error body. Other families override `invalid` and `error_body`."""

    invalid = 422

    @staticmethod
    def error_body(status: int, message: str) -> Json:
        kind = "validation" if status < 500 else "incomplete_generation"
        return {"error": message, "error_type": {424: "generation", 429: "overloaded"}.get(status, kind)}

    @staticmethod
    def admit(access: Access, request: Request) -> None:
        """Raise if the request may not be served. Its body has not been read."""
        access.check_page(request)
        access.check_key(request)

    @classmethod
    def explain(cls, error: Exception) -> tuple[int, str]:
        match error:
            case RequestValidationError():
                return cls.invalid, describe(map(_in_words, error.errors()))
            case InputError():
                return cls.invalid, str(error)
            case HTTPException():
                return cls.invalid if error.status_code == 400 else error.status_code, error.detail
            case OverloadedError():
                return 429, str(error)
            case GenerationError() | UnavailableError():
                log.warning("%s", error)  # a stream's status, which the access log has, was 200
                return 424 if isinstance(error, GenerationError) else 503, str(error)
            case ClientDisconnect():
                return 499, "the client hung up"
        frames = "".join(traceback.format_tb(error.__traceback__))  # without the message, which may quote the prompt
        log.error("failed with %s at\n%s", type(error).__name__, frames)
        return 500, "the request failed inside the server; its log has the cause"

    @classmethod
    def error_response(cls, error: Exception) -> Response:
        status, message = cls.explain(error)
        response = json_response(cls.error_body(status, message), status)
        if isinstance(error, HTTPException):
            response.headers.update(error.headers or {})
        return response

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                self.admit(request.app.state.access, request)
                return await handle(LimitedRequest(request.scope, request.receive))
            except Exception as error:
                return self.error_response(error)

        return guarded


class OpenRoute(TgiRoute):
    """A route that anybody may call, since it does no work and tells nothing."""

    @staticmethod
    def admit(access: Access, request: Request) -> None:
        pass


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the client hangs up first. The body must have been read."""
    task, hangup = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    request.app.state.work.add(task)
    try:
        await asyncio.wait((task, hangup), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        if task.cancelled():
            raise UnavailableError("the server is shutting down")
        return task.result()
    finally:
        request.app.state.work.remove(task)
        task.cancel()
        hangup.cancel()


async def tokenizing(request: Request, work: Callable[[], T]) -> T:
    """`work()` in the lane for the request's size, unless its client hangs up while it waits."""
    return await while_connected(request, TOKENS.run(len(await request.body()), work))


def cut_short(app: FastAPI) -> None:
    """End every request that is still at work, with an error that its client understands."""
    for task in app.state.work:
        task.cancel()


def _in_words(problem: Json) -> Json:
    if isinstance(problem.get("input"), bytes):
        return {"loc": ["body"], "msg": "expected JSON, sent with Content-Type: application/json"}
    return problem | {"loc": problem["loc"][1:] or problem["loc"]}
