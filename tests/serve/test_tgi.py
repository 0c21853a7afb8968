"""TGI's wire format, with scripted models where the output matters."""

import json

import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

from heedful.serve.app import create_app
from heedful.serve.routes.tgi_format import Parameters
from tests.scripted import EOS, Scripted
from tests.tiny import tiny_lm, tiny_tokenizer


@pytest.fixture(scope="module")
def client():
    models = {"first": tiny_lm(), "mixed": tiny_lm("dilution", "softmax", seed=1)}
    with TestClient(create_app(models, max_context=48)) as client:
        yield client


def post(client, route="/generate", inputs="Snow is", model=None, stream=None, **parameters):
    body = {"inputs": inputs, "parameters": parameters, "model": model, "stream": stream}
    return client.post(route, content=json.dumps(body), headers={"Content-Type": "application/json"})


def events_of(answer):
    *frames, rest = answer.content.decode("ascii").split("\n\n")
    assert not rest and all(frame.startswith("data: {") and "\n" not in frame for frame in frames)
    return [json.loads(frame[6:]) for frame in frames]


@pytest.mark.parametrize(
    ("script", "parameters", "pieces", "reason"),
    [
        ([" red", " lan", "tern", " glows"], {"stop": ["d lante"]}, [" red", " lan", "te"], "stop_sequence"),
        ([" lantern"], {"stop": ["tern", "an"]}, [" lan"], "stop_sequence"),
        ([" cold"], {"stop": ["is c"]}, [" cold"] * 4, "length"),  # the prompt is no part of a match
        (["a", "b", "#", "#"], {"stop": ["##END"]}, ["a", "b", "#", "#"], "length"),
        (["a", "b", "c", "d"], {"stop": "d"}, ["a", "b", "c", "d"], "stop_sequence"),
        ([b"\xf0", b"\x9f", b"\xa6", b"\x89"], {}, ["", "", "", "🦉"], "length"),
        ([b"\xe9", b"\xac", b"\xb1"], {}, ["", "", "鬱", "\ufffd"], "length"),
        ([b"\xe9", b"\xac", b"\xb1!"], {"stop": ["鬱"]}, ["", "", "鬱"], "stop_sequence"),
        ([" very", " cold", EOS], {}, [" very", " cold", ""], "eos_token"),
        (["a", EOS], {"ignore_eos": True}, ["a", "", "a", ""], "length"),
        (["up", "\u2029", "\x85\n\n", "down"], {}, ["up", "\u2029", "\x85\n\n", "down"], "length"),
    ],
)
def test_text_is_the_same_whole_and_streamed(script, parameters, pieces, reason):
    with TestClient(create_app({"scripted": Scripted(*script)})) as client:
        whole = post(client, details=True, max_new_tokens=4, **parameters).json()
        events = events_of(post(client, "/generate_stream", details=True, max_new_tokens=4, **parameters))
    assert whole["generated_text"] == events[-1]["generated_text"] == "".join(pieces)
    assert [event["token"] for event in events] == whole["details"]["tokens"]
    assert [(event["index"], event["token"]["text"]) for event in events] == [*enumerate(pieces, 1)]
    assert events[-1]["token"]["special"] == (script[(len(pieces) - 1) % len(script)] is EOS)
    assert all(event["generated_text"] is event["details"] is None for event in events[:-1])
    for details in (whole["details"], events[-1]["details"]):
        assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == (reason, len(pieces), None)


def test_each_route_has_its_shape(client):
    (text,) = post(client).json().values()
    assert post(client, "/").json() == [{"generated_text": "Snow is" + text}]
    assert post(client, "/", return_full_text=False).json() == [{"generated_text": text}]
    assert post(client, return_full_text=True).json() == {"generated_text": "Snow is" + text}
    assert post(client, model="first").json()["generated_text"] == text
    assert post(client, model="mixed").json()["generated_text"] != text
    for route, stream, prefix in [("/generate", True, ""), ("/generate_stream", False, ""), ("/", True, "Snow is")]:
        answer = post(client, route, stream=stream)
        assert answer.headers["content-type"] == "text/event-stream; charset=utf-8"
        assert (answer.headers["x-accel-buffering"], answer.headers["cache-control"]) == ("no", "no-cache")
        assert (events_of(answer)[-1]["generated_text"], events_of(answer)[-1]["details"]) == (prefix + text, None)


def test_nulls_neutral_values_and_unknown_fields_change_nothing(client):
    neutral = {"best_of": 1, "watermark": False, "stop": [], "top_p": 1.0, "typical_p": 1.0, "temperature": 1, "new": 3}
    expected = post(client).json()
    assert post(client, **dict.fromkeys(Parameters.model_fields)).json() == post(client, **neutral).json() == expected


@pytest.mark.parametrize("body", [{}, {"parameters": None}])
def test_a_request_without_parameters_samples(client, body):
    assert len({client.post("/generate", json={"inputs": "a"} | body).text for _ in range(4)}) > 1


@pytest.mark.parametrize(
    ("inputs", "truncate"), [("Snow 🦉 is", None), ("<s>Snow", None), ("The red lantern glows", 3)]
)
def test_the_model_sees_one_bos_and_tokenize_agrees(client, inputs, truncate):
    details = post(client, inputs=inputs, truncate=truncate, decoder_input_details=True).json()["details"]
    tokens, tokenizer = post(client, "/tokenize", inputs, truncate=truncate).json(), tiny_tokenizer()
    ids = [tokenizer.bos, *tokenizer.encode(inputs)[1 - truncate if truncate else 0 :]]
    assert [token["id"] for token in details["prefill"]] == [token["id"] for token in tokens] == ids
    assert ids.count(tokenizer.bos) == 1 and details["input_length"] == len(ids)
    assert details["prefill"][0]["logprob"] is None and all(token["logprob"] < 0 for token in details["prefill"][1:])
    assert "".join(token["text"] for token in tokens) == tokenizer.decode(ids)
    assert all(inputs.encode()[token["start"] : token["stop"]] == tokenizer.bytes_of(token["id"]) for token in tokens)


def test_attention_comes_with_each_token(client):
    details = post(client, attention=64, max_new_tokens=3).json()["details"]
    assert [event["token"] for event in events_of(post(client, stream=True, attention=64))][:3] == details["tokens"]
    for seen, token in enumerate(details["tokens"], details["input_length"]):
        assert sorted(token["attention"]["positions"]) == [*range(seen)]
        assert sum(token["attention"]["weights"]) == pytest.approx(1, abs=1e-5)
    assert "attention" not in post(client, details=True).text


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("inputs", value) for value in ("", None, ["Good day", ""], [11, 4_000_000], "a\ud800", "a" * 10**5)),
        *(("max_new_tokens", value) for value in (0, 1.5, "many", 48, 10**400)),
        *(("temperature", value) for value in (-1, float("nan"), float("inf"), 10**400)),
        *(("stop", value) for value in ([""], ["a"] * 17, ["a" * 1025], [1], ["\ud800"])),
        ("top_k", 0),
        ("top_p", 0),
        ("typical_p", 1.1),
        ("repetition_penalty", 0),
        ("frequency_penalty", 2.1),
        ("seed", -1),
        ("seed", 2**64),
        ("truncate", 0),
        ("top_n_tokens", 21),
        ("attention", 65),
        ("best_of", 2),
        ("watermark", True),
        ("grammar", {"type": "regex", "value": "a+"}),
        ("adapter_id", "mine"),
        ("model", "absent"),
        ("decoder_input_details", True),
    ],
    ids=lambda value: ascii(value)[:22],
)
def test_bad_values_are_refused_by_name_before_a_stream_starts(client, field, value):
    answer = post(client, "/generate_stream", **{field: value})
    assert (answer.status_code, answer.json()["error_type"]) == (422, "validation") and field in answer.json()["error"]
    assert post(client, max_new_tokens=1).status_code == 200


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=2)


@given(st.dictionaries(st.sampled_from(sorted(Parameters.model_fields)), VALUES, max_size=2))
def test_no_parameter_gives_a_server_error(client, parameters):
    assert post(client, **parameters).status_code in (200, 422)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"inputs":"a","parameters":3}'], ids=len
)
def test_a_malformed_body_gets_tgis_error(client, content):
    answer = client.post("/generate", content=content, headers={"Content-Type": "application/json"})
    assert (answer.status_code, answer.json()["error_type"]) == (422, "validation")


def test_an_unknown_route_or_method_gets_tgis_error(client):
    assert client.get("/absent").json()["error"] == "Not Found"
    assert (client.get("/generate").status_code, client.get("/generate").headers["allow"]) == (405, "POST")


@pytest.mark.parametrize("route", ["/generate", "/tokenize", "/translate", "/classify-bag"])
@pytest.mark.parametrize("chunked", [False, True])
def test_every_route_refuses_an_oversized_body(client, monkeypatch, route, chunked):
    monkeypatch.setattr("heedful.serve.routes.body.MAX_BODY", 100)
    content = b" " * 101
    answer = client.post(route, content=iter([content]) if chunked else content)
    assert answer.status_code == 413 and "limit is 100 bytes" in answer.json()["error"]
