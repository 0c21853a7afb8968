"""OpenAI's routes: /v1/completions, /v1/chat/completions and /v1/models."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping

from fastapi import APIRouter, Request, Response

from heedful.model.base import Model
from heedful.model.errors import InputError
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.job import Job
from heedful.serve.engine.options import Options
from heedful.serve.engine.results import Generation
from heedful.serve.errors import NoSuchModelError, naming
from heedful.serve.models import pick_engine
from heedful.serve.routes import events
from heedful.serve.routes.answers import Json, json_response, of_results
from heedful.serve.routes.openai_answers import ChatWriter, CompletionWriter, Writer
from heedful.serve.routes.openai_requests import ChatRequest, CompletionRequest, Message
from heedful.serve.routes.wire import TgiRoute, tokenizing, while_connected

DEFAULT_TOKENS = 16  # of a completion
MAX_TOKENS = 2**22  # in a request: each choice's prompt and output, and each alternative that they list


class OpenAiRoute(TgiRoute):
    invalid = 400

    @staticmethod
    def error_body(status: int, message: str) -> Json:
        kind = "rate_limit_error" if status == 429 else "server_error" if status >= 424 else "invalid_request_error"
        unknown_model = status == 404 and message.startswith("model:")
        code = "model_not_found" if unknown_model else "invalid_api_key" if status == 401 else None
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    @classmethod
    def explain(cls, error: Exception) -> tuple[int, str]:
        status, message = super().explain(error)
        return 404 if isinstance(error, NoSuchModelError) else status, message.replace("max_new_tokens", "max_tokens")


def router(models: Mapping[str, Model]) -> APIRouter:
    routes = APIRouter(route_class=OpenAiRoute, tags=["OpenAI"])
    started = int(time.time())

    def card(name: str, engine: Engine) -> Json:
        fields = {"id": name, "object": "model", "created": started, "owned_by": "heedful"}
        return fields | {"root": name, "max_model_len": engine.max_context}

    @routes.post("/v1/completions", responses=events.EITHER)
    async def complete(body: CompletionRequest, request: Request) -> Response:
        """Continue or score one or more prompts."""
        name, engine = pick_engine(request, body.model)
        tokenizer = engine.model.tokenizer
        return await _answer(request, engine, lambda: CompletionWriter(body, name, tokenizer, _jobs(engine, body)))

    @routes.post("/v1/chat/completions", responses=events.EITHER)
    async def chat(body: ChatRequest, request: Request) -> Response:
        """The assistant's next message. The model must have a chat template."""
        name, engine = pick_engine(request, body.model)
        tokenizer = engine.model.tokenizer
        return await _answer(request, engine, lambda: ChatWriter(body, name, tokenizer, _chat_jobs(engine, body)))

    @routes.get("/v1/models")
    async def list_models(request: Request) -> Response:
        """The language models, the default first."""
        return json_response({"object": "list", "data": [card(*item) for item in request.app.state.engines.items()]})

    @routes.get("/v1/models/{model:path}")
    async def get_model(model: str, request: Request) -> Response:
        """One language model."""
        return json_response(card(*pick_engine(request, model)))

    return routes


def encode_chat(engine: Engine, messages: list[Message], **variables: object) -> list[int]:
    plain = [message.plain() for message in messages]
    with naming("messages"):
        engine.refuse_overlong("".join(message["content"] for message in plain))
        return engine.model.encode_chat(plain, **variables)


def _jobs(engine: Engine, body: CompletionRequest) -> list[Job]:
    jobs: list[Job] = []
    asks = {"top_n_tokens": body.logprobs, "decoder_input_details": body.echo and body.logprobs is not None}
    options = body.options(**asks, max_new_tokens=body.max_tokens)
    for number, prompt in enumerate(body.prompt):
        with naming(f"prompt.{number}" if len(body.prompt) > 1 else "prompt"):
            ids = engine.encode(prompt)
            if body.max_tokens is None:
                usual = max(DEFAULT_TOKENS, body.min_tokens)
                options = body.options(**asks, max_new_tokens=max(min(usual, engine.max_context - len(ids)), 1))
            jobs += engine.samples(engine.prepare(ids, options, streamed=body.stream), body.n)
        _check_size(jobs, options)
    return jobs


def _chat_jobs(engine: Engine, body: ChatRequest) -> list[Job]:
    options = body.options(top_n_tokens=body.top_logprobs, max_new_tokens=body.max_completion_tokens or body.max_tokens)
    ids = encode_chat(engine, body.messages, **body.chat_template_kwargs.model_dump(exclude_none=True))
    with naming("messages"):
        jobs = engine.samples(engine.prepare(ids, options, streamed=body.stream, fill=True), body.n)
    _check_size(jobs, options)
    return jobs


def _check_size(jobs: list[Job], options: Options) -> None:
    read, whole = sum(len(job.prompt) for job in jobs), sum(job.max_length for job in jobs)
    listed = options.top_n_tokens * (whole if options.decoder_input_details else whole - read)
    if len(jobs) > 1 and (size := whole + listed + options.attention * (whole - read)) > MAX_TOKENS:
        raise InputError(
            f"the choices may come to {size:,} tokens and alternatives, and the limit is {MAX_TOKENS:,}; "
            "ask for fewer prompts, or a lower n, max_tokens or logprobs"
        )


async def _answer(request: Request, engine: Engine, prepare: Callable[[], Writer]) -> Response:
    """Everything is checked before a stream starts, so that a refusal has its own status."""
    writer = await tokenizing(request, prepare)
    engine.start(*writer.jobs)
    if writer.streamed:
        return events.EventStream(_chunks(engine, writer), writer.jobs, OpenAiRoute)
    try:
        results = await while_connected(request, _results(writer))
    finally:
        for job in writer.jobs:
            job.cancel()
    return await of_results(results, lambda: writer.whole(results))


async def _results(writer: Writer) -> list[Generation]:
    return await asyncio.gather(*(job.wait() for job in writer.jobs))


async def _chunks(engine: Engine, writer: Writer) -> AsyncGenerator[str, None]:
    for opening in writer.openings():
        yield events.event(opening)
    async for text in events.of_jobs(engine, writer.jobs, writer.chunk):
        yield text
    yield (events.event(writer.usage()) if writer.wants_usage else "") + "data: [DONE]\n\n"
