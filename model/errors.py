"""The error for anything that the user can put right."""

from collections.abc import Iterable, Mapping
from typing import Any


class InputError(ValueError):
    """Bad input. The command line prints the message as one line, and the server answers with a 4xx."""


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU or the host. PyTorch has a class for only some of these, and importing it is slow."""
    words = "out of memory", "can't allocate memory", "Storage size calculation overflowed"
    named = type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError)
    return named or (isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in words))


def describe(problems: Iterable[Mapping[str, Any]], most: int = 5) -> str:
    """Pydantic's findings as one line that names each field."""
    lines = []
    for problem in list(problems)[:most]:
        field = ".".join(str(part)[:80] for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        lines.append(f"{field}: {message}" if field else message)
    return "; ".join(lines)
