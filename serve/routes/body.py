"""Reading a request's body, within limits that are checked before the memory is spent."""

import asyncio
import json
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException

MAX_BODY = 64 * 2**20  # bytes; room for a bag of photos in base64
MAX_DEPTH = 32  # of arrays and objects inside one another
MAX_VALUES = 2**21  # room for 16 prompts of 128K token ids
MAX_STRUCTURES = 100_000  # strings, arrays and objects, which cost far more than numbers
SLICE = 2**16  # bytes that are examined without letting another thread run

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}

_large_bodies = ThreadPoolExecutor(1, "json")  # one at a time, which bounds the memory


class LimitedRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        too_large, received = HTTPException(413, f"body: the limit is {MAX_BODY:,} bytes"), 0
        if int(self.headers.get("content-length", 0)) > MAX_BODY:
            raise too_large
        async for chunk in super().stream():
            if (received := received + len(chunk)) > MAX_BODY:
                raise too_large
            yield chunk

    async def json(self) -> Any:
        return await parse_json(await self.body())


async def parse_json(content: bytes) -> Any:
    if len(content) <= SLICE:
        return _parse(content)
    # Python's parser keeps the interpreter to itself, on any thread, unless it has Python code to call on the way.
    hooks = {"parse_int": lambda digits: int(digits), "parse_float": lambda digits: float(digits)}
    return await asyncio.get_running_loop().run_in_executor(_large_bodies, lambda: _parse(content, **hooks))


def _parse(content: bytes, **hooks: Any) -> Any:
    _check_shape(content)
    try:
        return json.loads(content.decode("utf-8-sig", "surrogatepass"), **hooks)
    except UnicodeDecodeError as error:
        raise HTTPException(400, f"body: not valid JSON at byte {error.start}: it must be in UTF-8") from None
    except json.JSONDecodeError as error:
        raise HTTPException(400, f"body: not valid JSON at character {error.pos}: {error.msg}") from None
    except ValueError:
        raise HTTPException(400, "body: a number has too many digits") from None


def _check_shape(content: bytes) -> None:
    """Count what parsing would build, from the brackets and commas outside strings: `[],` takes 20 times its size."""
    quotes = containers = values = depth = 0
    escape = b""  # a backslash that ended the last slice
    for start in range(0, len(content), SLICE):
        piece = (escape + content[start : start + SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * piece.endswith(b"\\")
        parts = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        outside = b"".join(parts[quotes % 2 :: 2])
        brackets = outside.replace(b",", b"")
        depths = [*accumulate(map(_STEP.__getitem__, brackets), initial=depth)]
        quotes, depth = quotes + len(parts) - 1, depths[-1]
        containers, values = containers + len(brackets), values + len(outside) - len(brackets)
        for count, limit, what in [
            (max(depths), MAX_DEPTH, "levels of nesting"),
            ((quotes + containers) // 2, MAX_STRUCTURES, "strings, arrays and objects"),
            (values + 1, MAX_VALUES, "values"),
        ]:
            if count > limit:
                raise HTTPException(400, f"body: JSON may have at most {limit:,} {what}")
