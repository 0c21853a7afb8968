"""The error for anything that the user can put right."""

from collections.abc import Iterable, Mapping
from typing import Any


class InputError(ValueError):
    """Bad input. The command line prints the message as one line, and the server answers with a 4xx."""


def describe(problems: Iterable[Mapping[str, Any]], most: int = 5) -> str:
    """Pydantic's findings as one line that names each field."""
    lines = []
    for problem in list(problems)[:most]:
        field = ".".join(str(part)[:80] for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        lines.append(f"{field}: {message}" if field else message)
    return "; ".join(lines)
