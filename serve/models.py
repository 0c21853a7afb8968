"""The models that one server holds, by name."""

from collections.abc import Mapping
from typing import TypeVar

from fastapi import Request

from heedful.model.base import Model
from heedful.model.lm import LanguageModel
from heedful.serve.engine.engine import Engine
from heedful.serve.errors import NoSuchModelError

M = TypeVar("M", bound=Model)

PLACEHOLDERS = ("dummy", "tgi")  # what huggingface_hub and TGI's examples send for "whichever you serve"


def of_kind(models: Mapping[str, Model], kind: type[M]) -> dict[str, M]:
    return {name: model for name, model in models.items() if isinstance(model, kind)}


def pick(models: Mapping[str, Model], kind: type[M], name: str | None) -> tuple[str, M]:
    """The model that a request names, or else the first of its kind."""
    fitting = of_kind(models, kind)
    if not fitting:
        raise NoSuchModelError(f"model: this server has no {kind.kind}")
    if name is None:
        name = next(iter(fitting))
    if name not in fitting:
        raise NoSuchModelError(f"model: no {kind.kind} is named {name[:80]!r}; choose from {', '.join(fitting)}")
    return name, fitting[name]


def pick_engine(request: Request, name: str | None) -> tuple[str, Engine]:
    state = request.app.state
    name, _ = pick(state.models, LanguageModel, None if name in PLACEHOLDERS and name not in state.models else name)
    return name, state.engines[name]
