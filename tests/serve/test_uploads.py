"""Slow and large requests, over real sockets, neither last for ever nor hold up the others."""

import contextlib
import http.client
import json
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from heedful.serve import process, uploads
from heedful.serve.app import create_app
from heedful.serve.engine.engine import Engine
from heedful.serve.routes.lanes import Lanes
from tests.live import serving, wait_until
from tests.tiny import tiny_lm

BRIEF = {"inputs": "a", "parameters": {"max_new_tokens": 2}}
BOOKS = 33  # asyncio has 32 threads at most


@pytest.fixture(scope="module")
def app():
    return create_app({"tiny": tiny_lm()}, max_context=256)


@pytest.fixture(scope="module")
def client(app):
    with serving(app) as url, httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
        yield client


@contextlib.contextmanager
def connected(client):
    with contextlib.closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port, 30)) as connection:
        connection.connect()
        yield connection


def begin(connection, path, start, length):
    connection.request("POST", path, start, {"Content-Type": "application/json", "Content-Length": str(length)})


def padded(size):
    return json.dumps(BRIEF).ljust(size).encode()


def trickle(connection, piece, most):
    """Send `piece` every 20 ms until the server says something. Returns whether it did."""
    for _ in range(most):
        if select.select([connection.sock], [], [], 0.02)[0]:
            return True
        connection.send(piece)
    return False


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/translate"])
def test_a_body_that_stalls_gets_408_however_much_came_first(client, monkeypatch, path):
    monkeypatch.setattr(uploads, "PATIENCE", 0.1)
    with connected(client) as connection:
        begin(connection, path, b" " * 10**6, 2 * 10**6)
        answer = connection.getresponse()
        assert answer.status == 408 and answer.will_close and "0.1 seconds" in str(json.load(answer)["error"])


def test_a_trickle_is_ended_and_a_steady_upload_is_not(client, monkeypatch):
    monkeypatch.setattr(uploads, "PATIENCE", 0.5)
    with connected(client) as connection:
        begin(connection, "/generate", b"{", 10**6)
        assert trickle(connection, b" ", 1000) and connection.getresponse().status == 408
    with connected(client) as connection:
        begin(connection, "/generate", padded(100), 100 + 40 * 8192 + 1)
        assert not trickle(connection, b" " * 8192, 40)
        connection.send(b" ")
        assert connection.getresponse().status == 200


@pytest.mark.parametrize("used", [False, True])
def test_headers_that_never_end_lose_their_connection(client, monkeypatch, used):
    monkeypatch.setattr(process, "KEEP_ALIVE", 0.4)
    with connected(client) as connection:
        if used:  # by a request that outlasts the limit
            begin(connection, "/generate", padded(100), 101)
            assert not trickle(connection, b"", 25)
            connection.send(b" ")
            assert "generated_text" in json.load(connection.getresponse())
        connection.send(b"GET /health HTTP/1.1\r\n")
        assert connection.sock.recv(1) == b""


def test_large_bodies_share_an_allowance_and_give_it_back(app, client, monkeypatch):
    def status(size):
        return client.post("/generate", content=padded(size), headers={"Content-Type": "application/json"}).status_code

    allowance = app.middleware_stack
    while not isinstance(allowance, uploads.Uploads):
        allowance = getattr(allowance, "app", None) or allowance._app
    monkeypatch.setattr(uploads, "MAX_HELD", 10**6)
    with connected(client) as connection:
        begin(connection, "/generate", b" " * (10**6 - 1), 2 * 10**6)
        wait_until(lambda: allowance._held == 10**6 - 1)
        assert status(uploads.SMALL + 1) == 429
        assert status(uploads.SMALL) == 200
    wait_until(lambda: status(10**6) == 200)
    assert status(10**6) == 200 and status(10**6 + 1) == 429


def test_long_texts_are_read_few_at_a_time_and_a_short_one_passes_them(client, monkeypatch):
    go, arrived, reading, run, prepare = threading.Event(), [], [], Lanes.run, Engine.prepare

    def held(self, prompt, *args, **options):
        if len(prompt) > 1:
            reading.append(1)
            assert go.wait(60)
        return prepare(self, "a", *args, **options)

    monkeypatch.setattr(Engine, "prepare", held)
    monkeypatch.setattr(Lanes, "run", lambda *args: arrived.append(1) or run(*args))
    with ThreadPoolExecutor(BOOKS) as pool:
        try:
            books = [pool.submit(client.post, "/generate", json=BRIEF | {"inputs": "a" * 40_000}) for _ in range(BOOKS)]
            wait_until(lambda: len(arrived) == BOOKS and len(reading) >= 2)
            assert client.post("/generate", json=BRIEF).status_code == 200 and len(reading) == 2
        finally:
            go.set()
    assert {book.result().status_code for book in books} == {200}
