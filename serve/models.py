"""The models that one server holds, by name."""

from collections.abc import Mapping
from typing import TypeVar

from heedful.model.base import Model
from heedful.model.errors import InputError

M = TypeVar("M", bound=Model)


def of_kind(models: Mapping[str, Model], kind: type[M]) -> dict[str, M]:
    return {name: model for name, model in models.items() if isinstance(model, kind)}


def pick(models: Mapping[str, Model], kind: type[M], name: str | None) -> tuple[str, M]:
    """The model that a request names, or else the first of its kind."""
    fitting = of_kind(models, kind)
    if not fitting:
        raise InputError(f"model: this server has no {kind.kind}")
    if name is None:
        name = next(iter(fitting))
    if name not in fitting:
        raise InputError(f"model: no {kind.kind} is named {name[:80]!r}; choose from {', '.join(fitting)}")
    return name, fitting[name]
