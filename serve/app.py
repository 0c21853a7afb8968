"""The HTTP application: every family of routes over one set of models."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from heedful import __version__
from heedful.model.base import Model
from heedful.model.lm import LanguageModel
from heedful.model.threads import release_team
from heedful.serve.body_limit import BodyLimit
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.limits import MAX_CONTEXT, MAX_QUEUE
from heedful.serve.engine.runner import cache_budget
from heedful.serve.models import of_kind
from heedful.serve.routes import bags, libretranslate, maps, status, tgi, viewer
from heedful.serve.routes.wire import TgiRoute


def create_app(
    models: Mapping[str, Model],
    *,
    max_context: int = MAX_CONTEXT,
    cache_gib: float | None = None,
    max_queue: int = MAX_QUEUE,
    evict: bool = True,
) -> FastAPI:
    """Serve `models` by name. The first of each kind is its default.

    Routes find each language model's engine in `app.state.engines`, under the model's name.
    """
    app = FastAPI(title="heedful", version=__version__, redirect_slashes=False, lifespan=_lifespan)
    generators = of_kind(models, LanguageModel)
    app.state.engines = {
        name: Engine(
            model,
            max_context=max_context,
            cache_gib=cache_budget(model, cache_gib, sharers=len(generators)) / 2**30,
            max_queue=max_queue,
            evict=evict,
        )
        for name, model in generators.items()
    }
    for family in (tgi, status, libretranslate, bags, maps, viewer):
        app.include_router(family.router(models))
    app.add_middleware(BodyLimit)
    app.add_exception_handler(HTTPException, _no_such_route)
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    response = TgiRoute.error_response(error)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


@contextlib.asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    """No request is answered, not even /health, until a GPU's kernels are warm."""
    with contextlib.ExitStack() as engines:
        for engine in app.state.engines.values():
            engines.enter_context(engine)
            if engine.model.device.type == "cuda":
                await asyncio.to_thread(engine.warm_up)
        release_team()  # this thread's, from loading the models
        yield
