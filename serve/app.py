"""The HTTP application: every family of routes over one set of models."""

from collections.abc import Mapping

from fastapi import FastAPI

from heedful import __version__
from heedful.model.base import Model
from heedful.serve.routes import bags, libretranslate, maps, tgi


def create_app(models: Mapping[str, Model]) -> FastAPI:
    """Serve `models` by name. The first of each kind is its default."""
    app = FastAPI(title="heedful", version=__version__, redirect_slashes=False)
    for family in (tgi, libretranslate, bags, maps):
        app.include_router(family.router(models))
    return app
