"""/docs: its examples work, and nothing that can be drawn from its schema gives a server error."""

import json
import os
import re

import pytest
import schemathesis
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, given, settings

import heedful
from heedful.serve.app import create_app
from heedful.serve.routes.schema import EXAMPLES
from tests.chatting import chatting
from tests.scripted_translator import Scripted
from tests.tiny import tiny_lm

CASES = int(os.environ.get("FUZZ_CASES", 12))  # for each route, valid and invalid


@pytest.fixture(scope="module")
def client():
    models = {"tiny": chatting(tiny_lm(layers=1)), "translator": Scripted(), "bags": heedful.load("bags")}
    with TestClient(create_app(models, max_context=64)) as client:
        yield client


@pytest.fixture(scope="module")
def schema(client):
    return client.get("/openapi.json").json()


def has_shape(answer, example):
    if isinstance(example, dict):
        return all(name in answer and has_shape(answer[name], value) for name, value in example.items())
    return isinstance(answer, list) and has_shape(answer[0], example[0]) if isinstance(example, list) else True


def test_each_route_is_described_and_its_example_works(client, schema):
    assert schema["paths"].keys() == EXAMPLES.keys()
    for path, operations in schema["paths"].items():
        ((method, operation),) = operations.items()
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("example")
        names = {parameter["name"]: parameter["example"] for parameter in operation.get("parameters", ())}
        answer = client.request(method, path.format(**names), json=body).raise_for_status()
        media, shown = next(iter(operation["responses"]["200"]["content"].items()))
        assert operation["description"] and answer.headers["content-type"].startswith(media)
        assert has_shape(answer.json(), shown["example"]) if "json" in media else shown["example"][:25] in answer.text


def test_the_page_needs_no_other_host(client):
    addresses = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert len(addresses) == 3 and all(a.startswith("/") and client.get(a).status_code == 200 for a in addresses)


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", [path for path, (body, _) in EXAMPLES.items() if body])
def test_fuzzing_finds_no_server_error(client, schema, path, mode):
    """Most drawn requests name no served model, or no language, so each is also sent on top of the example."""
    example = EXAMPLES[path][0]

    @settings(max_examples=CASES, suppress_health_check=list(HealthCheck))
    @given(schemathesis.openapi.from_dict(schema)[path]["POST"].as_strategy(mode))
    def holds(case):
        bodies = [case.body]
        if isinstance(case.body, dict):
            bodies += [example | {name: value} for name, value in case.body.items()]
        for body in bodies:
            kind = {"Content-Type": "application/json"}
            answer = client.post(path, content=json.dumps(body, default=str), headers=kind)
            assert answer.status_code in (200, 400, 404, 422), body
            assert 'data: {"error"' not in answer.text, body

    holds()
