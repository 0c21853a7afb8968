"""How the routes that imitate another server read a request's fields."""

from typing import Any

from pydantic import AfterValidator, ConfigDict, model_validator

from heedful.model.config import Config


def only(*neutral: Any) -> Any:
    """A field of the API that is not built, and is accepted where it would change nothing."""

    def check(value: Any) -> Any:
        if value not in neutral:
            raise ValueError("not supported by this server; leave it out")
        return value

    return AfterValidator(check)


class Body(Config):
    """Null means "not given", and unknown fields are ignored."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return {name: value for name, value in fields.items() if value is not None} if type(fields) is dict else fields
