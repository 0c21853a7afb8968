"""Real sockets and the real client."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, OverloadedError, ValidationError

from heedful.serve.app import create_app
from heedful.serve.engine.runner import Runner
from heedful.serve.engine.scheduler import Scheduler
from heedful.serve.routes import events
from tests.live import serving, wait_until
from tests.scripted import Gate, Scripted, is_empty
from tests.tiny import tiny_lm


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """With telemetry on, the client calls the Hub in order to write its User-Agent."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(scope="module")
def url():
    with serving(create_app({"tiny": tiny_lm(), "other": tiny_lm("dilution")}, max_context=256)) as url:
        yield url


@pytest.fixture
def narrow(monkeypatch):
    """A server that runs one request and queues two: its url, its model's gate, and its engine."""
    monkeypatch.setattr("heedful.serve.engine.runner.MAX_RUNNING", 1)
    model = Scripted("up", "\u2029", "down")
    gate, app = Gate(model), create_app({"scripted": model}, max_queue=2)
    engine = app.state.engines["scripted"]
    with serving(app) as url:
        yield url, gate, engine
        gate.open()


def hub(url):
    return InferenceClient(url, provider="hf-inference", api_key="unused", timeout=30)


def send(url, *, stream, tokens=900):
    """A connection on which a request has been sent, and nothing read."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    body = {"inputs": "go", "stream": stream, "parameters": {"max_new_tokens": tokens}}
    connection.request("POST", "/generate", json.dumps(body), {"Content-Type": "application/json"})
    return contextlib.closing(connection)


@pytest.mark.parametrize("route", ["", "/generate"])
def test_the_hub_client_gets_the_same_whole_and_streamed(url, route):
    generate = hub(url + route).text_generation
    options = {"max_new_tokens": 8, "temperature": 0.9, "seed": 31, "top_n_tokens": 2, "return_full_text": False}
    whole = generate("Snow is", details=True, decoder_input_details=True, **options)
    streamed = list(generate("Snow is", details=True, stream=True, **options))
    assert (
        generate("Snow is", **options) == "".join(generate("Snow is", stream=True, **options)) == whole.generated_text
    )
    assert [dict(event.token) for event in streamed] == [dict(token) for token in whole.details.tokens]
    assert [[top["id"] for top in tops] for tops in whole.details.top_tokens] == [
        [top.id for top in event.top_tokens] for event in streamed
    ]
    last = streamed[-1].details
    assert (last.seed, last.generated_tokens, last.input_length) == (31, 8, len(whole.details.prefill))
    assert last["cache_kept"] == whole.details["cache_kept"] == 1


def test_the_hub_client_checks_health_and_limits(url):
    assert hub(url).health_check() and hub(url).get_endpoint_info()["max_total_tokens"] == 256
    with pytest.raises(ValidationError, match=r"max_new_tokens 300 .* 256"):
        hub(url).text_generation("Snow is", max_new_tokens=300, stream=True)


def test_concurrent_streams_on_two_models_match_lone_requests(url):
    def text(number, route):
        parameters = {"seed": number, "do_sample": True, "max_new_tokens": 12}
        body = {"inputs": "Snow " * (1 + 3 * number), "model": ["tiny", "other"][number % 2], "parameters": parameters}
        return json.loads(client.post(route, json=body).text.split("data: ")[-1])["generated_text"]

    with httpx.Client(base_url=url, timeout=30) as client, ThreadPoolExecutor(8) as pool:
        together = list(pool.map(text, range(8), ["/generate_stream"] * 8))
        assert together == [text(number, "/generate") for number in range(8)]


def test_a_line_separator_reaches_the_hub_client(narrow):
    pieces = hub(narrow[0] + "/generate").text_generation("go", max_new_tokens=3, stream=True)
    assert list(pieces) == ["up", "\u2029", "down"]


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_the_work_running_or_queued(narrow, stream):
    url, gate, engine = narrow
    gate.shut()
    with send(url, stream=stream):
        gate.wait_for_call()
        (running,) = engine._worker.scheduler.running
        with send(url, stream=stream):
            wait_until(lambda: engine.stats.waiting)
        wait_until(lambda: not engine.stats.waiting)
    wait_until(running.future.cancelled)
    gate.open()
    wait_until(lambda: not engine.busy)
    assert len(gate.calls) == 1 and is_empty(engine)
    assert hub(url + "/generate").text_generation("go", max_new_tokens=1) == "up"


def test_hanging_up_in_mid_stream_stops_the_work(narrow):
    url, _, engine = narrow
    with send(url, stream=True, tokens=130_000) as connection:
        assert connection.getresponse().readline().startswith(b"data: ")
        (job,) = engine._worker.scheduler.running
    wait_until(lambda: not engine.busy)
    assert job.future.cancelled() and is_empty(engine)


def test_a_waiting_stream_is_pinged(narrow, monkeypatch):
    url, gate, _ = narrow
    monkeypatch.setattr(events, "PING_AFTER", 0.01)
    gate.shut()
    with send(url, stream=True, tokens=1) as connection:
        answer = connection.getresponse()
        assert answer.read(8) == b": ping\n\n"
        gate.open()
        assert b'"generated_text":"up"' in answer.read()


def test_a_failed_step_raises_in_the_client_and_the_server_carries_on(narrow):
    url, gate, engine = narrow
    generate, pieces = hub(url + "/generate").text_generation, []
    gate.fails_on = engine.model.script[1]
    with pytest.raises(GenerationError, match="OutOfMemoryError") as failure:
        generate("go", max_new_tokens=9)
    with pytest.raises(GenerationError):
        pieces.extend(generate("go", max_new_tokens=9, stream=True))
    assert pieces == ["up", "\u2029"] and "secret" not in str(failure.value)
    assert hub(url).health_check() and generate("go", max_new_tokens=1) == "up"


@pytest.mark.parametrize("broken", [(Scheduler, "next_turn"), (Runner, "check")], ids=["loop", "device"])
def test_health_is_green_under_load_and_red_once_the_engine_dies(narrow, monkeypatch, broken):
    url, gate, engine = narrow
    gate.shut()
    with send(url, stream=False) as running, send(url, stream=False) as queued, send(url, stream=True) as streamed:
        wait_until(lambda: gate.calls and engine.stats.waiting == 2)
        assert hub(url).health_check()  # while the engine is stuck inside the model
        with pytest.raises(OverloadedError):
            hub(url).text_generation("go", stream=True)
        full = httpx.post(url + "/v1/completions", json={"prompt": ["go", "on"], "stream": True})
        assert (full.status_code, full.json()["error"]["type"], engine.stats.waiting) == (429, "rate_limit_error", 2)

        monkeypatch.setattr(*broken, lambda _: 1 / 0)
        gate.fails_on = engine.model.script[0]
        gate.open()
        assert running.getresponse().status == queued.getresponse().status == 503
        assert b"engine has died" in streamed.getresponse().read()
    health = httpx.get(url + "/health")
    assert (health.status_code, health.json()) == (503, {"error": "unhealthy", "error_type": "healthcheck"})
    assert httpx.post(url + "/generate", json={"inputs": "go"}).status_code == 503 and is_empty(engine)
