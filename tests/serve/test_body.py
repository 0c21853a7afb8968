"""The limits on a request's body, and the writing of long answers."""

import asyncio
import json

import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from heedful.serve.app import create_app
from heedful.serve.routes import answers, body
from tests.tiny import tiny_lm

TRICKY = '\\"[[[\\\\"{{\\'
TEXTS = st.text(st.sampled_from('"\\[]{},a \n\u2029é🦉'), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, list | dict) else 0


@given(VALUES, st.integers(1, 9))
def test_depth_is_measured_exactly_wherever_the_slices_fall(value, size):
    content = json.dumps([TRICKY, value], ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body, "SLICE", size)
        patch.setattr(body, "MAX_DEPTH", depth(value) + 1)
        assert asyncio.run(body.parse_json(content)) == [TRICKY, value]
        patch.setattr(body, "MAX_DEPTH", depth(value))
        with pytest.raises(HTTPException, match="nesting"):
            asyncio.run(body.parse_json(content))


@given(VALUES)
def test_an_answer_in_slices_is_the_same_ascii_json(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(answers, "SLICE", 2)
        written = answers.in_slices(value)
    assert written.isascii() and json.loads(written) == value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[" * 32 + b"]" * 32, "32 levels"),
        (b"[" + b"[]," * 100_000 + b"0]", "100,000 strings, arrays and objects"),
        (b"[" + b'"",' * 100_000 + b"0]", "100,000 strings, arrays and objects"),
        (b"[" + b"0," * 10**6 + b"0]", "1,000,000 values"),
        (b"1" * 5000, "too many digits"),
        (b'"\xff"', "UTF-8"),
        (b"nope", "at character 5"),
    ],
    ids=len,
)
def test_every_route_refuses_costly_json_before_building_it(monkeypatch, content, message):
    monkeypatch.setattr(body, "MAX_VALUES", 10**6)
    client = TestClient(create_app({"tiny": tiny_lm()}))
    paths = [path for path, methods in client.get("/openapi.json").json()["paths"].items() if "post" in methods]
    assert len(paths) > 9
    for path in paths:
        answer = client.post(path, content=b'{"x":%b}' % content, headers={"Content-Type": "application/json"})
        assert answer.status_code in (400, 422) and message in answer.text, path
