"""Text Generation Inference's routes: /generate, /generate_stream and /."""

from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from heedful.model.base import Model
from heedful.model.errors import InputError
from heedful.serve.errors import naming
from heedful.serve.models import pick_engine
from heedful.serve.routes import events
from heedful.serve.routes.answers import of_results
from heedful.serve.routes.tgi_format import GenerateRequest, Writer
from heedful.serve.routes.wire import TgiRoute, tokenizing, while_connected


def router(models: Mapping[str, Model]) -> APIRouter:
    routes = APIRouter(route_class=TgiRoute, tags=["TGI"])

    @routes.post("/generate", responses=events.EITHER)
    async def generate(body: GenerateRequest, request: Request) -> Response:
        """Continue a text. With `stream`, the answer is an event for each token."""
        return await _generate(body, request, stream=body.stream)

    @routes.post("/generate_stream", response_class=events.EventStream, status_code=200)
    async def generate_stream(body: GenerateRequest, request: Request) -> Response:
        """Continue a text, with an event for each token."""
        return await _generate(body, request, stream=True)

    @routes.post("/", responses=events.EITHER)
    async def generate_at_root(body: GenerateRequest, request: Request) -> Response:
        """As /generate, but a whole answer comes in a list, and the text starts with the prompt by default."""
        return await _generate(body, request, stream=body.stream, root=True)

    return routes


async def _generate(body: GenerateRequest, request: Request, *, stream: bool, root: bool = False) -> Response:
    """Everything is checked before a stream starts, so that a refusal has its own status."""
    _, engine = pick_engine(request, body.model)
    if stream and body.parameters.decoder_input_details:
        raise InputError("parameters.decoder_input_details: not available in a stream")
    with naming("inputs"):
        job = await tokenizing(request, lambda: engine.prepare(body.inputs, body.parameters, streamed=stream))
    writer = Writer(body, engine.model.tokenizer, full_text=root)
    engine.start(job)
    if stream:
        return events.EventStream(events.of_jobs(engine, [job], lambda _, news: writer.event(news)), [job], TgiRoute)
    result = await while_connected(request, job.wait())
    return await of_results([result], lambda: [writer.whole(result)] if root else writer.whole(result))
