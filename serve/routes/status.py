"""GET /health, /info and /metrics."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from heedful import __version__
from heedful.kernels.inputs import backend
from heedful.model.base import Model
from heedful.model.translation.base import Translator
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.options import MAX_STOPS
from heedful.serve.metrics import Scraped
from heedful.serve.routes.answers import json_response
from heedful.serve.routes.wire import OpenRoute, TgiRoute


def router(models: Mapping[str, Model]) -> APIRouter:
    routes = APIRouter(route_class=TgiRoute, tags=["Status"])

    async def health(request: Request) -> Response:
        """200 while every engine is alive, however busy, and otherwise 503."""
        if all(engine.alive for engine in request.app.state.engines.values()):
            return json_response({"status": "ok"})
        return json_response({"error": "unhealthy", "error_type": "healthcheck"}, 503)

    for path in "/health", "/ping":
        routes.add_api_route(path, health, include_in_schema=path == "/health", route_class_override=OpenRoute)

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """For Prometheus, with vLLM's names."""
        text = await run_in_threadpool(generate_latest, Scraped(await request.app.state.collect()))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @routes.get("/info")
    async def info(request: Request) -> Response:
        """Every served model, and in TGI's fields the default one's limits, device and kernels."""
        engines: dict[str, Engine] = request.app.state.engines
        listed = {name: _describe(name, model, engines.get(name)) for name, model in models.items()}
        default = listed[next(iter(engines or models))]
        place = {field: default.get(field) for field in ("device", "dtype", "kernels")}
        tgi = _tgi_fields(default["name"], engines.get(default["name"]))
        return json_response(tgi | place | {"models": [*listed.values()]})

    return routes


def _describe(name: str, model: Model, engine: Engine | None) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "name": name,
        "kind": model.kind,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "device": str(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
    }
    if isinstance(model, Translator):
        fields["pairs"] = model.pairs
    if engine:
        config = engine.model.config
        fields |= {
            "kernels": backend(model.device),
            "layers": config.layers,
            "heads": config.heads,
            "operators": [config.operator(layer) for layer in range(config.layers)],
            "max_context": engine.max_context,
            "evict": engine.evict,
            "chat": engine.model.tokenizer.chat_template is not None,
        }
    return fields


def _tgi_fields(name: str, engine: Engine | None) -> dict[str, Any]:
    return {
        "model_id": name,
        "model_sha": None,
        "model_pipeline_tag": "text-generation" if engine else None,
        "router": "heedful",
        "version": __version__,
        "sha": None,
        "docker_label": None,
        "max_input_tokens": engine.max_context - 1 if engine else 0,
        "max_total_tokens": engine.max_context if engine else 0,
        "max_concurrent_requests": engine.max_running + (engine.max_queue or 0) if engine else 0,
        "max_best_of": 1,
        "max_stop_sequences": MAX_STOPS,
        "max_client_batch_size": 1,
        "validation_workers": 1,
    }
