"""GET / and /static/…: the viewer's files, read from the package."""

import hashlib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from heedful.model.base import Model
from heedful.serve.routes.wire import OpenRoute

# Spelled out, since the system's table may call a script plain text, and browsers would then refuse it.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

# The page may load and call this server alone, and Trusted Types forbids turning any string into markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'self'; require-trusted-types-for 'script'"
)
HEADERS = {"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def router(models: Mapping[str, Model]) -> APIRouter:
    """The page asks /info for the models, so its files are the same on every server."""
    routes = APIRouter(route_class=OpenRoute, include_in_schema=False)
    folder = files("heedful.serve") / "static"
    known = {file.name: file for file in folder.iterdir() if PurePath(file.name).suffix in MEDIA_TYPES}

    @routes.api_route("/static/{name}", methods=["GET", "HEAD"])
    def static(name: str, request: Request) -> Response:
        if name not in known:
            raise HTTPException(404)
        content = known[name].read_bytes()
        headers = HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=MEDIA_TYPES[PurePath(name).suffix])

    @routes.api_route("/", methods=["GET", "HEAD"])
    def page(request: Request) -> Response:
        return static("index.html", request)

    return routes
