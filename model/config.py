"""The base of every model's and recipe's settings."""

import contextlib
import json
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from heedful.model.errors import InputError, describe

Size = Annotated[int, Field(ge=1, le=2**20)]  # of a layer, along one axis


class Config(BaseModel):
    """Typed, frozen settings that refuse unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(describe(error.errors())) from None

    def override(self, assignments: Iterable[str]) -> Self:
        """A copy with assignments such as "schedule.steps=500" applied. A value is JSON, or else a bare word."""
        fields = self.model_dump()
        for assignment in assignments:
            path, equals, value = assignment.partition("=")
            if not equals:
                raise InputError(f"expected FIELD=VALUE, got {assignment!r}")
            *parents, name = path.split(".")
            group = fields
            for parent in parents:
                if not isinstance(group.get(parent), dict):
                    raise InputError(f"{path}: there is no group of fields named {parent!r}")
                group = group[parent]
            if name not in group:
                raise InputError(f"{path}: no such field; choose from {', '.join(group)}")
            group[name] = value
            with contextlib.suppress(json.JSONDecodeError):
                group[name] = json.loads(value)
        return self.parse(fields)


class Nullable(Config):
    """Settings in which None, or JSON's null, means "not given"."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        return {name: value for name, value in fields.items() if value is not None or name not in cls.model_fields}
