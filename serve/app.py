"""The HTTP application: every family of routes over one set of models."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from heedful import __version__
from heedful.model.base import Model
from heedful.model.lm import LanguageModel
from heedful.model.threads import release_team
from heedful.serve.access import Access
from heedful.serve.engine.budget import cache_budgets
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.limits import MAX_CONTEXT, MAX_QUEUE
from heedful.serve.metrics import Metrics
from heedful.serve.models import of_kind
from heedful.serve.routes import bags, libretranslate, maps, openai, schema, status, tgi, tokens, viewer
from heedful.serve.routes.wire import TgiRoute
from heedful.serve.tracing import Tracing
from heedful.serve.uploads import Uploads


def create_app(
    models: Mapping[str, Model],
    *,
    max_context: int = MAX_CONTEXT,
    cache_gib: float | None = None,
    max_queue: int = MAX_QUEUE,
    evict: bool = True,
    reuse: bool = True,
    access: Access | None = None,
) -> FastAPI:
    """Serve `models` by name. The first of each kind is its default.

    `app.state` holds the `models`, each language model's engine in `engines`, the rules of `access`, the tasks
    at `work` for requests, and `collect`, which gives what /metrics shows.
    """
    app = FastAPIOffline(
        title="heedful",
        version=__version__,
        redirect_slashes=False,
        lifespan=_lifespan,
        swagger_ui_parameters={"validatorUrl": None, "defaultModelsExpandDepth": 0},
    )
    generators = of_kind(models, LanguageModel)
    budgets = cache_budgets([*generators.values()], cache_gib, max_context)
    engines = {
        name: Engine(model, max_context=max_context, cache_gib=gib, max_queue=max_queue, evict=evict, reuse=reuse)
        for (name, model), gib in zip(generators.items(), budgets, strict=True)
    }
    access, metrics = access or Access(), Metrics(engines)
    app.state.models, app.state.engines, app.state.access = models, engines, access
    app.state.work, app.state.collect = set(), metrics.scrape

    routers = [family.router(models) for family in (tgi, openai, tokens, libretranslate, bags, maps, status, viewer)]
    for router in routers:
        app.include_router(router)
    schema.complete(app, [route for router in routers for route in router.routes])
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(Uploads)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id"],
        )
    app.add_middleware(Tracing, metrics=metrics)
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    return (openai.OpenAiRoute if request.scope["path"].startswith("/v1/") else TgiRoute).error_response(error)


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
