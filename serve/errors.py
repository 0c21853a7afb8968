"""Failures that the server reports, apart from bad input, and a way to say where bad input was."""

import contextlib
from collections.abc import Iterator

from heedful.model.errors import InputError


class NoSuchModelError(InputError):
    """A request names a model that the server doesn't hold."""


class OverloadedError(RuntimeError):
    """A queue is full. The client should try again later."""


class GenerationError(RuntimeError):
    """One request failed while it ran. The engine carries on."""


class UnavailableError(RuntimeError):
    """The engine has died or been closed, and will run nothing more."""


@contextlib.contextmanager
def naming(field: str) -> Iterator[None]:
    """Put the name of a request's field in front of any complaint about its value."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{field}: {error}") from None
