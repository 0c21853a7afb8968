"""LibreTranslate's routes: /translate, /languages and /detect."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, ValidationError, field_validator
from starlette.exceptions import HTTPException
from starlette.types import Message

from heedful.model.base import Model
from heedful.model.errors import InputError, describe
from heedful.model.text.textfile import decode_text
from heedful.model.translation.base import Translator
from heedful.model.translation.document import Document
from heedful.model.translation.languages import detect, name_of
from heedful.model.translation.masked import Masked
from heedful.model.translation.task import BEAM_SIZE, MAX_BEAM_SIZE, Result, Search, Task, Translated, translate_batch
from heedful.serve.access import Access
from heedful.serve.batcher import Batcher
from heedful.serve.models import of_kind, pick
from heedful.serve.routes.answers import json_response
from heedful.serve.routes.body import parse_json
from heedful.serve.routes.lanes import Lanes
from heedful.serve.routes.wire import TgiRoute, while_connected

MAX_BODY = 4 * 2**20  # bytes
MAX_CHARACTERS = 200_000  # in all texts of a request
MAX_TEXTS = 2000
MAX_ALTERNATIVES = 10
MAX_ATTENTION = 64
MAX_FIELDS = 100  # in a form
BATCH = 32  # sentences
SHORT = 4000  # characters or bytes

Body = TypeVar("Body", bound=BaseModel)

# Reading a text is pure Python. Several documents at once would keep the engines from the interpreter.
_texts = Lanes("texts", {SHORT: 2, math.inf: 1})


class DetectRequest(BaseModel):
    q: str | list[str] = Field(description="a text, or in JSON a list of texts")
    api_key: Any = Field(default=None, description="in place of the Authorization header, if the server has a key")

    @field_validator("q", mode="plain", json_schema_input_type=str | list[str])
    @classmethod
    def within_limits(cls, q: Any) -> Any:
        texts = q if isinstance(q, list) else [q]
        if len(texts) > MAX_TEXTS:
            raise ValueError(f"it has {len(texts):,} texts, and the limit is {MAX_TEXTS:,}")
        if not q or not all(isinstance(text, str) for text in texts):
            raise ValueError("expected a text or a list of texts, not empty")
        if (size := sum(map(len, texts))) > MAX_CHARACTERS:
            raise ValueError(f"it has {size:,} characters, and the limit is {MAX_CHARACTERS:,}")
        return q

    @property
    def texts(self) -> list[str]:
        return [self.q] if isinstance(self.q, str) else self.q

    @property
    def size(self) -> int:
        return sum(len(text) + 1 for text in self.texts)


class TranslateRequest(DetectRequest):
    source: str = Field(description="a language code, or auto")
    target: str
    format: Literal["text", "html"] = "text"
    alternatives: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] = 0
    beam_size: Annotated[int, Field(ge=1, le=MAX_BEAM_SIZE)] = BEAM_SIZE
    attention: Annotated[int, Field(ge=0, le=MAX_ATTENTION, description="source positions for each target token")] = 0
    model: str | None = None


class LibreTranslateRoute(TgiRoute):
    invalid = 400

    @staticmethod
    def error_body(status: int, message: str) -> dict[str, Any]:
        return {"error": message}

    @staticmethod
    def admit(access: Access, request: Request) -> None:
        """The key may be in the body, so `_fields` checks it."""
        access.check_page(request)


def router(models: Mapping[str, Model]) -> APIRouter:
    translators = list(of_kind(models, Translator).values())
    pairs = list(dict.fromkeys(pair for translator in translators for pair in translator.pairs))
    codes = list(dict.fromkeys(code for pair in pairs for code in pair))
    batcher: Batcher[Search, Masked, Translated] = Batcher(translate_batch, BATCH)
    routes = APIRouter(route_class=LibreTranslateRoute, tags=["LibreTranslate"], lifespan=batcher.lifespan)

    async def respond(body: TranslateRequest) -> Response:
        _, named = pick(models, Translator, body.model)
        task = await _texts.run(
            body.size,
            Task,
            translators if body.model is None else [named],
            body.texts,
            body.source,
            body.target,
            body.format,
            body.beam_size,
            body.alternatives if body.format == "text" else 0,
            body.attention,
        )
        translated = {search: await batcher.run(search, sentences) for search, sentences in task.work.items()}
        return await _texts.run(body.size, lambda: json_response(_answer(body, task.finish(translated))))

    @routes.post("/translate", openapi_extra=_documented(TranslateRequest))
    async def translate(request: Request) -> Response:
        """Translate a text or a list of texts, keeping layout, placeholders and tags."""
        return await while_connected(request, respond(await _read(request, TranslateRequest)))

    @routes.post("/detect", openapi_extra=_documented(DetectRequest))
    async def detect_language(request: Request) -> Response:
        """The language of a text."""
        body = await _read(request, DetectRequest)
        found = await _texts.run(body.size, lambda: detect(Document("\n\n".join(body.texts)).prose(), codes))
        return json_response([found._asdict()])

    @routes.get("/languages")
    async def languages(request: Request) -> Response:
        """Each language, with those that it can be translated into."""
        await _fields(request)
        targets = {code: [target for source, target in pairs if source == code] for code in codes}
        return json_response([{"code": code, "name": name_of(code), "targets": targets[code]} for code in codes])

    return routes


def _answer(body: TranslateRequest, results: list[Result]) -> dict[str, Any]:
    columns: dict[str, list[Any]] = {"translatedText": [result.text for result in results]}
    if detections := [result.detection._asdict() for result in results if result.detection]:
        columns["detectedLanguage"] = detections
    if body.alternatives:
        columns["alternatives"] = [result.alternatives for result in results]
    if body.attention:
        columns["attention"] = [result.attention for result in results]
    return {key: column[0] if isinstance(body.q, str) else column for key, column in columns.items()}


async def _read(request: Request, shape: type[Body]) -> Body:
    fields = await _fields(request)
    try:
        return shape.model_validate({name: value for name, value in fields.items() if value not in (None, "")})
    except ValidationError as error:
        raise InputError(describe(error.errors())) from None


async def _fields(request: Request) -> dict[str, Any]:
    """The fields of a request that has the key, from JSON, a form or the query string."""
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY:
            raise HTTPException(400, f"body: the limit is {MAX_BODY:,} bytes")
    kind = request.headers.get("content-type", "").lower()
    fields: dict[str, Any]
    if content.startswith(b"{") or (content and "json" in kind):  # curl -d calls everything a form
        if not isinstance(fields := await parse_json(bytes(content)), dict):
            raise InputError("body: expected a JSON object")
    elif kind.startswith("multipart/"):
        fields = _parse_form(request.scope["query_string"]) | await _parse_multipart(request, bytes(content))
    else:
        fields = await _texts.run(len(content), _parse_form, request.scope["query_string"] + b"&" + content)
    try:
        request.app.state.access.check_key(request, fields.get("api_key"))
    except HTTPException as error:
        raise HTTPException(403, f"{error.detail}, or as api_key") from None
    return fields


def _parse_form(content: bytes) -> dict[str, Any]:
    try:
        fields = parse_qsl(content.decode(), errors="strict", max_num_fields=MAX_FIELDS)
    except ValueError as error:
        raise InputError(f"body: not a form in UTF-8: {error}") from None
    return _once_each(fields)


async def _parse_multipart(request: Request, content: bytes) -> dict[str, Any]:
    async def replay() -> Message:
        return {"type": "http.request", "body": content}

    async with Request(request.scope, replay).form(max_fields=MAX_FIELDS, max_part_size=MAX_BODY) as form:
        parts = form.multi_items()
        return _once_each([(n, v if isinstance(v, str) else decode_text(await v.read(), n)) for n, v in parts])


def _once_each(fields: list[tuple[str, str]]) -> dict[str, Any]:
    if sum(name == "q" for name, _ in fields) > 1:
        raise InputError("q: it is given more than once; send a list of texts as JSON")
    return dict(fields)


def _documented(shape: type[BaseModel]) -> dict[str, Any]:
    kinds = ("application/json", "application/x-www-form-urlencoded")
    return {
        "requestBody": {"required": True, "content": {kind: {"schema": shape.model_json_schema()} for kind in kinds}}
    }
