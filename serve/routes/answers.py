"""Writing JSON. It is ASCII only: some clients split lines at U+2028, or guess another charset."""

import contextlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import orjson
from fastapi import Response

from heedful.serve.engine.results import Generation
from heedful.serve.routes.lanes import TOKENS

Json = dict[str, Any]

SLICE = 1024  # items of a list that are written without letting another thread run
TOKEN_TEXT = 4  # bytes in a usual token

_ESCAPING = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def to_json(content: Any) -> str:
    with contextlib.suppress(UnicodeDecodeError, orjson.JSONEncodeError):  # it is ten times as fast, but can't escape
        return orjson.dumps(content).decode("ascii")
    return _ESCAPING.encode(content)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def long_response(content: Any) -> Response:
    """An answer that may list every token of a book. Written off the event loop, it lets the streams go on."""
    return Response(in_slices(content), media_type="application/json")


async def of_results(results: Iterable[Generation], write: Callable[[], Any]) -> Response:
    """What `write` makes of `results`, in the lane for so many tokens."""
    tokens = sum(len(result.prompt_logprobs) + len(result.token_ids) for result in results)
    return await TOKENS.run(TOKEN_TEXT * tokens, lambda: long_response(write()))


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
