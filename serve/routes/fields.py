"""How the routes that imitate another server read a request's fields."""

from collections.abc import Sequence
from typing import Any

from pydantic import AfterValidator, ConfigDict

from heedful.model.config import Nullable


def check_neutral(value: Any, neutral: Sequence[Any], prefix: str = "") -> Any:
    if value not in neutral:
        raise ValueError(f"{prefix}not supported by this server; leave it out")
    return value


def only(*neutral: Any) -> Any:
    """A field of the API that is not built, and is accepted where it would change nothing."""
    return AfterValidator(lambda value: check_neutral(value, neutral))


class Body(Nullable):
    """Null means "not given", and unknown fields are ignored."""

    model_config = ConfigDict(extra="ignore")
