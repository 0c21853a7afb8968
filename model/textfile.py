"""Turning a user's file into text."""

import io

from heedful.model.errors import InputError


def decode_text(content: bytes, name: str) -> str:
    """UTF-8, with or without a byte order mark, and with any line ending read as "\\n"."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes, so it is binary or UTF-16; save the file as UTF-8")
    return text
