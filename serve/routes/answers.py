"""Writing JSON. It is ASCII only: some clients split lines at U+2028, or guess another charset."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import Any

import orjson
from fastapi import Response

Json = dict[str, Any]

SLICE = 1024  # items of a list that are written without letting another thread run

_ESCAPING = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def to_json(content: Any) -> str:
    with contextlib.suppress(UnicodeDecodeError, orjson.JSONEncodeError):  # it is ten times as fast, but can't escape
        return orjson.dumps(content).decode("ascii")
    return _ESCAPING.encode(content)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


async def long_response(make: Callable[[], Any]) -> Response:
    """An answer that may list every token of a book, made and written while the streams go on."""
    return await asyncio.to_thread(lambda: Response(in_slices(make()), media_type="application/json"))


def in_slices(content: Any, levels: int = 4) -> str:
    """As `to_json`, in many short calls if there are long lists within so many `levels`."""
    if isinstance(content, list) and len(content) > SLICE:
        parts = (to_json(content[start : start + SLICE])[1:-1] for start in range(0, len(content), SLICE))
        return f"[{','.join(parts)}]"
    if levels and isinstance(content, list) and content and isinstance(content[0], dict):
        return f"[{','.join(in_slices(item, levels - 1) for item in content)}]"
    if levels and isinstance(content, dict):
        return "{" + ",".join(f"{to_json(key)}:{in_slices(value, levels - 1)}" for key, value in content.items()) + "}"
    return to_json(content)
