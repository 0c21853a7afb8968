"""Metrics and logs, and what they show of clients that hang up or stop reading, on each route that generates."""

import contextlib
import http.client
import json
import logging
import socket

import httpx
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import heedful
from heedful.serve import tracing
from heedful.serve.app import create_app
from heedful.serve.engine.engine import Engine
from tests.chatting import chatting
from tests.live import serving, wait_until
from tests.scripted import EOS, Gate, Scripted, is_empty
from tests.scripted_translator import Scripted as Translator
from tests.tiny import TEXT, tiny_lm

LONG = {  # by route, a request for many tokens, and its number of choices
    "/generate": ({"inputs": "go", "parameters": {"max_new_tokens": 30_000}}, 1),
    "/v1/completions": ({"prompt": ["go", "on"], "n": 2, "max_tokens": 30_000}, 4),
    "/v1/chat/completions": ({"messages": [{"role": "user", "content": "go"}], "max_tokens": 30_000}, 1),
}


def scrape(text):
    """By each sample's name, followed by its labels' values apart from the model's."""
    return {
        " ".join(
            [sample.name, *(value for label, value in sample.labels.items() if label != "model_name")]
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@contextlib.contextmanager
def sent(url, route, stream):
    """A connection that has read nothing, and can't take much."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.request(
        "POST", route, json.dumps(LONG[route][0] | {"stream": stream}), {"Content-Type": "application/json"}
    )
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    with contextlib.closing(connection):
        yield connection


def test_every_series_starts_at_zero_and_counts_what_happened():
    with TestClient(create_app({"scripted": Scripted("a", "b", "c", EOS)})) as client:
        before = scrape(client.get("/metrics").text)
        for most in 2, 9:
            client.post("/v1/completions", json={"prompt": [20] * 5, "max_tokens": most})
        client.post("/generate", json={})
        client.request("BREW", "/mine")
        text = client.get("/metrics").text
    after = scrape(text)
    vllm = {name for name in after if name.startswith("vllm:")}
    assert {before[name] for name in vllm} == {0} and 'vllm:num_requests_waiting{model_name="scripted"} 0' in text
    expected = {
        "vllm:prompt_tokens_total": 10,
        "vllm:generation_tokens_total": 6,
        "vllm:request_success_total length": 1,
        "vllm:request_success_total stop": 1,
        "vllm:request_generation_tokens_bucket 2.0": 1,
        "vllm:request_generation_tokens_bucket 5.0": 2,
        "vllm:request_prompt_tokens_sum": 10,
        "vllm:inter_token_latency_seconds_count": 4,
        "vllm:time_to_first_token_seconds_bucket +Inf": 2,
        "heedful:http_requests_total POST /generate 422": 1,
        "heedful:http_requests_total other other 404": 1,
        "heedful:http_request_duration_seconds_count POST /v1/completions": 2,
    }
    assert {name: after[name] for name in expected} == expected
    parts = sum(after[f"vllm:request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert 0 < parts == pytest.approx(after["vllm:e2e_request_latency_seconds_sum"], abs=0.05)


def test_evicted_keys_and_reused_prefixes_are_counted():
    with TestClient(create_app({"selective": heedful.load("selective")}, cache_gib=0.25)) as client:
        body = {"prompt": " ".join(TEXT * 24), "max_tokens": 1}
        usages = [client.post("/v1/completions", json=body).json()["usage"] for _ in range(2)]
        found = scrape(client.get("/metrics").text)
    cold, warm = (usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cold == 0 < warm == found["vllm:prefix_cache_hits_total"] < found["vllm:prefix_cache_queries_total"]
    assert found["heedful:keys_evicted_total"] > 0 == found["vllm:kv_cache_usage_perc"]


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_on_any_route_leaves_the_gauges_at_zero(monkeypatch, stream):
    monkeypatch.setattr("heedful.serve.engine.runner.MAX_RUNNING", 4)
    model = chatting(Scripted("up"))
    gate, app = Gate(model), create_app({"scripted": model})

    def read(*names):
        found = scrape(httpx.get(f"{url}/metrics").text)
        return [found[f"vllm:{name}"] for name in names]

    with serving(app) as url:
        with contextlib.ExitStack() as connections:
            for route in [*LONG] * 2:
                connections.enter_context(sent(url, route, stream))
            wait_until(lambda: gate.calls and read("num_requests_running", "num_requests_waiting") == [4, 8])
            assert read("kv_cache_usage_perc")[0] > 0
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "request_success_total abort"
        wait_until(lambda: read(*names) == [0, 0, 0, 12])
        assert is_empty(app.state.engines["scripted"]) and not app.state.work


@pytest.mark.parametrize("route", LONG)
def test_a_client_that_stops_reading_stops_its_generation(route):
    app = create_app({"scripted": chatting(Scripted("x" * 4000))})
    engine = app.state.engines["scripted"]

    def paused():
        return engine.running == LONG[route][1] and all(job.paused for job in [*engine._worker.scheduler.running])

    with serving(app) as url, sent(url, route, stream=True):
        wait_until(paused)
        assert httpx.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 2}).status_code == 200
        wait_until(paused)
        assert engine.stats.tokens_written < 4000


@pytest.mark.parametrize("route", LONG)
def test_a_failed_step_and_a_dead_engine_are_errors_in_each_format(route):
    model = chatting(Scripted("up", "down"))
    gate, app = Gate(model), create_app({"scripted": model})
    gate.fails_on = model.script[1]
    with TestClient(app) as client:
        whole, streamed = (client.post(route, json=LONG[route][0] | {"stream": stream}) for stream in (False, True))
        assert (whole.status_code, streamed.status_code) == (424, 200)
        assert streamed.text.endswith(f"data: {whole.text}\n\n") and "OutOfMemoryError" in whole.text
        wait_until(lambda: is_empty(app.state.engines["scripted"]))
        app.state.engines["scripted"].close()
        assert client.post(route, json=LONG[route][0]).status_code == client.get("/health").status_code == 503


@pytest.fixture
def logged(capsys, monkeypatch):
    """Reads standard output and standard error, once `start_logging` has been called."""
    for logger in map(logging.getLogger, ("heedful", "heedful.access", "uvicorn")):
        for name in "handlers", "propagate", "level":
            monkeypatch.setattr(logger, name, getattr(logger, name))
    return capsys.readouterr


def test_logs_have_the_request_id_and_nothing_that_the_client_wrote(logged, monkeypatch):
    tracing.start_logging("info")
    secret = "".join(["Rumpel", "stiltskin"])
    with serving(create_app({"tiny": tiny_lm(), "translator": Translator()}, max_context=32)) as url:
        answers = [
            httpx.post(f"{url}/generate", json={"inputs": secret}, headers={"X-Request-Id": "mine-1"}),
            httpx.post(f"{url}/translate?q={secret}&source=en&target=fr", headers={"X-Request-Id": f"<{secret}>"}),
            httpx.get(f"{url}/v1/models/{secret}"),
            httpx.get(f"{url}/{secret}"),
        ]
        httpx.get(f"{url}/health")
        monkeypatch.setattr(Engine, "prepare", lambda _, prompt, *args, **kwargs: {}[prompt])
        answers.append(httpx.post(f"{url}/generate", json={"inputs": secret}))
    out, err = logged()
    ids = [answer.headers["x-request-id"] for answer in answers]
    assert ids[0] == "mine-1" and len({*ids}) == 5 and secret not in out + err
    routes = ["POST /generate 200", "POST /translate 200", "GET /v1/models/{model:path} 404", "GET other 404"]
    assert len(out.splitlines()) == 5 and f"[{ids[-1]}] failed with KeyError" in err
    assert all(f"[{name}] {route} " in out for name, route in zip(ids, [*routes, "POST /generate 500"], strict=True))
