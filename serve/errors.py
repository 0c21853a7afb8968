"""Failures that the server reports, apart from bad input."""


class OverloadedError(RuntimeError):
    """A queue is full. The client should try again later."""
