"""The tokenizer's routes, as TGI and vLLM have them: /tokenize, /detokenize and /tokenizer_info."""

from collections.abc import Mapping
from typing import Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt, model_validator

from heedful.model.base import Model
from heedful.model.errors import InputError
from heedful.model.text.tokenizer import SEAM
from heedful.serve.engine.detokenizer import spell
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.options import Options
from heedful.serve.errors import naming
from heedful.serve.models import pick_engine
from heedful.serve.routes.answers import Json, json_response, long_response
from heedful.serve.routes.fields import Body
from heedful.serve.routes.openai import encode_chat
from heedful.serve.routes.openai_requests import Messages
from heedful.serve.routes.tgi_format import Parameters
from heedful.serve.routes.wire import TgiRoute, tokenizing

MAX_CHARACTERS = 2**22  # in a `prompt`, which needn't fit the context: lm-eval cuts long documents up itself


class TokenizeRequest(Body):
    inputs: str | None = Field(default=None, description="TGI's form: the answer lists each token with its offsets")
    parameters: Parameters = Field(default=Parameters(), description="with inputs; only truncate matters")
    prompt: str | None = Field(default=None, max_length=MAX_CHARACTERS, description="vLLM's form: the answer has ids")
    add_special_tokens: bool = Field(default=True, description="start a prompt with BOS, if the model has one")
    messages: Messages | None = Field(default=None, description="a chat, as /v1/chat/completions would read it")
    return_token_strs: bool = Field(default=False, description="with prompt or messages, add each token's text")
    model: str | None = None

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if [self.inputs, self.prompt, self.messages].count(None) != 2:
            raise ValueError("give exactly one of inputs, prompt and messages")
        return self


class DetokenizeRequest(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)
    model: str | None = None


def router(models: Mapping[str, Model]) -> APIRouter:
    routes = APIRouter(route_class=TgiRoute, tags=["Tokenizer"])

    @routes.post("/tokenize")
    async def tokenize(body: TokenizeRequest, request: Request) -> Response:
        """A text's tokens as the model would see them. Offsets count UTF-8 bytes."""
        _, engine = pick_engine(request, body.model)
        answer = _ids if body.inputs is None else _spans
        return await tokenizing(request, lambda: long_response(answer(engine, body)))

    @routes.post("/detokenize")
    async def detokenize(body: DetokenizeRequest, request: Request) -> Response:
        """The text of token ids, with special tokens spelt out."""
        _, engine = pick_engine(request, body.model)
        return await tokenizing(request, lambda: long_response({"prompt": "".join(_texts(engine, body.tokens))}))

    @routes.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str | None = None) -> Response:
        """The special tokens and the chat template."""
        tokenizer = pick_engine(request, model)[1].model.tokenizer
        special = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos, "pad_token": None}
        spelt = {name: None if token is None else tokenizer.label(token) for name, token in special.items()}
        return json_response(spelt | {"chat_template": tokenizer.chat_template})

    return routes


def _ids(engine: Engine, body: TokenizeRequest) -> Json:
    model, text = engine.model, body.prompt or ""
    if body.messages:
        ids = encode_chat(engine, body.messages)
    else:
        with naming("prompt"):
            ids = model.encode(text) if body.add_special_tokens else model.tokenizer.encode(text, special=True)
    texts = {"token_strs": _texts(engine, ids)} if body.return_token_strs else {}
    return {"tokens": ids, "count": len(ids), "max_model_len": engine.max_context} | texts


def _spans(engine: Engine, body: TokenizeRequest) -> list[Json]:
    text = body.inputs or ""
    with naming("inputs"):
        ids = engine.prepare(text, Options.parse({"truncate": body.parameters.truncate})).prompt
        places = _places(text, ids, engine)
    texts = spell([*map(engine.model.tokenizer.bytes_of, ids)])
    return [
        {"id": token, "text": added, "start": start, "stop": stop}
        for token, added, (start, stop) in zip(ids, texts, places, strict=True)
    ]


def _places(text: str, ids: list[int], engine: Engine) -> list[tuple[int, int]]:
    """Where in the text each of `ids` is. They end with it, and BOS has no width."""
    tokenizer = engine.model.tokenizer
    tail = text[-(len(ids) + SEAM) * tokenizer.longest :]  # a truncated text may be of any length
    skipped = len(text[: -len(tail)].encode(errors="surrogatepass"))
    spans = tokenizer.spans(tail)[-len(ids) :]
    places = [(skipped + start, skipped + stop) for _, start, stop in spans]
    if ids[0] != engine.model.bos or (len(spans) == len(ids) and spans[0][0] == ids[0]):
        return places
    places = places[len(places) - len(ids) + 1 :]
    start = places[0][0] if places else skipped + spans[-1][2]
    return [(start, start), *places]


def _texts(engine: Engine, ids: list[int]) -> list[str]:
    """What each token adds to the text, with special ones spelt out."""
    tokenizer, size = engine.model.tokenizer, engine.model.config.vocab_size
    if not all(0 <= token < size for token in ids):
        raise InputError(f"tokens: ids must lie between 0 and {size - 1}")
    return spell([tokenizer.bytes_of(token) or tokenizer.label(token).encode() for token in ids])
