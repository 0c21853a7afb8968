"""Text Generation Inference's routes: /generate, /generate_stream, / and /tokenize."""

import asyncio
from collections.abc import AsyncGenerator, Mapping

from fastapi import APIRouter, Request, Response

from heedful.model.base import Model
from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.job import Job
from heedful.serve.engine.options import Options
from heedful.serve.errors import naming
from heedful.serve.models import pick
from heedful.serve.routes import events
from heedful.serve.routes.tgi_format import GenerateRequest, Writer, spans
from heedful.serve.routes.wire import TgiRoute, json_response, while_connected


def router(models: Mapping[str, Model]) -> APIRouter:
    routes = APIRouter(route_class=TgiRoute)

    def engine_for(body: GenerateRequest, request: Request) -> Engine:
        engine: Engine = request.app.state.engines[pick(models, LanguageModel, body.model)[0]]
        return engine

    @routes.post("/generate")
    async def generate(body: GenerateRequest, request: Request) -> Response:
        """Continue a text. With `stream`, the answer is an event for each token."""
        return await _generate(engine_for(body, request), body, request, stream=bool(body.stream))

    @routes.post("/generate_stream")
    async def generate_stream(body: GenerateRequest, request: Request) -> Response:
        """Continue a text, with an event for each token."""
        return await _generate(engine_for(body, request), body, request, stream=True)

    @routes.post("/")
    async def generate_at_root(body: GenerateRequest, request: Request) -> Response:
        """As /generate, but a whole answer comes in a list, and the text starts with the prompt by default."""
        return await _generate(engine_for(body, request), body, request, stream=bool(body.stream), root=True)

    @routes.post("/tokenize")
    def tokenize(body: GenerateRequest, request: Request) -> Response:
        """The prompt's tokens as the model would see them, with their offsets in UTF-8 bytes."""
        engine = engine_for(body, request)
        with naming("inputs"):
            ids = engine.prepare(body.inputs, Options.parse({"truncate": body.parameters.truncate})).prompt
        return json_response(spans(body.inputs, ids, engine.model.tokenizer))

    return routes


async def _generate(
    engine: Engine, body: GenerateRequest, request: Request, *, stream: bool, root: bool = False
) -> Response:
    """Everything is checked before a stream starts, so that a refusal has its own status."""
    if stream and body.parameters.decoder_input_details:
        raise InputError("parameters.decoder_input_details: not available in a stream")
    with naming("inputs"):
        job = await asyncio.to_thread(engine.prepare, body.inputs, body.parameters, streamed=stream)
    writer = Writer(body, engine.model.tokenizer, full_text=root)
    engine.start(job)
    if stream:
        return events.EventStream(_events(engine, job, writer), job.cancel)
    answer = await asyncio.to_thread(writer.whole, await while_connected(request, job.wait()))
    return json_response([answer] if root else answer)


async def _events(engine: Engine, job: Job, writer: Writer) -> AsyncGenerator[str, None]:
    try:
        async for tokens in job.read_batches(events.PING_AFTER, lambda: events.pause(engine.running)):
            yield "".join(events.event(writer.next_event(token)) for token in tokens) or events.PING
        yield events.event(writer.last_event(await job.wait()))
    except Exception as error:  # a stream that just ended would look like success
        yield events.event(TgiRoute.error_body(*TgiRoute.explain(error)))
