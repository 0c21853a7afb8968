"""POST /attention-map."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Self

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic import Field, StrictInt, model_validator

from heedful.kernels.maps.trace import Work
from heedful.model.bags.classifier import BagClassifier
from heedful.model.base import Model
from heedful.model.lm import LanguageModel
from heedful.model.translation.base import Translator
from heedful.serve.maps.mapping import Given, map_of, warm_up
from heedful.serve.maps.options import Format, MapOptions
from heedful.serve.maps.pacer import Pacer
from heedful.serve.maps.passage import Reader
from heedful.serve.maps.store import BUDGETS, Store
from heedful.serve.models import of_kind, pick
from heedful.serve.routes.bags import Images, read_images
from heedful.serve.routes.wire import TgiRoute, while_connected

MEDIA_TYPES = {"json": "application/json", "png": "image/png", "npy": "application/octet-stream"}
ADVICE = "shorten the text, or serve with a larger --max-context, and a --cache-gib that holds it"


class MapRequest(MapOptions):
    text: str | None = Field(default=None, min_length=1)
    token_ids: list[StrictInt] | None = Field(
        default=None, min_length=1, fail_fast=True, description="in place of text; no BOS is added"
    )
    images: Images | None = None
    model: str | None = Field(default=None, description="default: the first that fits the input")
    format: Format = "json"

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if [self.text, self.token_ids, self.images].count(None) != 2:
            raise ValueError("give exactly one of text, token_ids and images")
        return self

    def kind(self, models: Mapping[str, Model]) -> type[Model]:
        """The kind of model that is meant."""
        if self.model is not None:
            return Model
        if self.images:
            return BagClassifier
        translators_only = of_kind(models, Translator) and not of_kind(models, LanguageModel)
        return Translator if self.target is not None or self.languages or translators_only else LanguageModel


def router(models: Mapping[str, Model]) -> APIRouter:
    readers: dict[str, Reader] = {}
    pacer = Pacer(lambda: any(reader.engine.busy for reader in readers.values()))
    store = Store(max((BUDGETS[model.device.type] for model in models.values()), default=0))

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        for name, engine in app.state.engines.items():
            readers[name] = Reader(engine, engine.max_context, ADVICE)
            if engine.model.device.type == "cuda":
                await pacer.run(warm_up(readers[name]), engine.model.device)
        yield

    routes = APIRouter(route_class=TgiRoute, tags=["Maps"], lifespan=lifespan)

    def answer(source: Reader | Model, given: Given, body: MapRequest) -> Work[bytes]:
        found = yield from map_of(source, given, body, store)
        return (yield from found.encode(body.format))

    async def respond(body: MapRequest) -> bytes:
        name, model = pick(models, body.kind(models), body.model)
        given = body.text or body.token_ids or await read_images(body.images or [])
        return await pacer.run(answer(readers.get(name, model), given, body), model.device)

    @routes.post("/attention-map", responses={200: {"content": {media: {} for media in MEDIA_TYPES.values()}}})
    async def attention_map(body: MapRequest, request: Request) -> Response:
        """What a model attends to: any layers, heads and window, pooled to at most `max_size` cells a side."""
        return Response(await while_connected(request, respond(body)), media_type=MEDIA_TYPES[body.format])

    return routes
