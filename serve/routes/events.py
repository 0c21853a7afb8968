"""Server-sent events, in the one spelling that every client reads."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from heedful.serve.engine.engine import Engine
from heedful.serve.engine.job import Job
from heedful.serve.engine.reading import read_batches
from heedful.serve.engine.results import Generation, Token
from heedful.serve.routes.answers import Json, to_json
from heedful.serve.routes.wire import TgiRoute, while_connected

PING = ": ping\n\n"  # a comment, which keeps proxies and clients from giving up
PING_AFTER = 5.0  # seconds of silence
WRITE_EVERY = 0.0005  # seconds


def pause(streams: int) -> float:
    """Seconds between one stream's writes, so that together they take a bounded share of the interpreter."""
    return WRITE_EVERY * streams if streams > 4 else 0


async def of_jobs(
    engine: Engine, jobs: Sequence[Job], write: Callable[[int, Token | Generation], Json]
) -> AsyncGenerator[str, None]:
    """An event for each token of the job with each index. A job's last token comes in its `Generation`."""
    async for batch in read_batches(jobs, PING_AFTER, lambda: pause(engine.running)):
        yield "".join([event(write(index, news)) for index, news in batch]) or PING


def event(content: Any) -> str:
    return f"data: {to_json(content)}\n\n"


class EventStream(StreamingResponse):
    """Cancels the jobs however the stream ends, even if the client hangs up while there is nothing to send."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[str, None], jobs: Sequence[Job], family: type[TgiRoute]) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._jobs, self._family = jobs, family

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(Request(scope, receive), self.stream_response(send))
        except (ClientDisconnect, OSError):
            pass
        except Exception as error:  # a stream that just ended would look like success
            self._stop()
            last = event(self._family.error_body(*self._family.explain(error)))
            await send({"type": "http.response.body", "body": last.encode()})
        finally:
            self._stop()

    def _stop(self) -> None:
        for job in self._jobs:
            job.cancel()


EITHER: dict[int | str, Json] = {200: {"content": {EventStream.media_type: {}}}}  # for /docs: JSON, or a stream
